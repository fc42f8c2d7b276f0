//! The two phases of `doctor` that follow the matrix products when it is given a language model.

use sconce::generate::ModelFiles;
use sconce::models::qwen3::Quantisation;
use sconce::runtime::doctor::{Check, Status};
use sconce::runtime::{AttentionMode, Drift, RuntimeOptions};
use sconce::{ErrorKind, Result, Runtime};

/// Generates with each kind of attention and each quantisation. `fused` was opened from `options` with fused attention.
pub fn examine(files: &ModelFiles, options: &RuntimeOptions, fused: &Runtime) -> Result<(Vec<Check>, Vec<Drift>)> {
    let (mut checks, mut drift) = (Vec::new(), Vec::new());
    let mut phase = |name: &str, runtime: &Runtime, quantisation: Option<Quantisation>| {
        let row = |status, error| Check::new(name, runtime.precision(), status, error);
        checks.push(match files.load(runtime, quantisation).and_then(|model| model.examine(name)) {
            Ok((check, found)) => {
                if quantisation.is_none() {
                    drift = found;
                }
                check
            }
            Err(error) => match error.kind() {
                ErrorKind::Input if quantisation.is_none() => return Err(error),
                // It is too large, or is quantised already.
                ErrorKind::Input | ErrorKind::OutOfMemory => row(Status::Skip, error),
                _ => row(Status::Fail, error),
            },
        });
        Ok(())
    };
    phase("generate, eager attention", &options.clone().attention(AttentionMode::Eager).open()?, None)?;
    phase("generate, fused attention", fused, None)?;
    for quantisation in [Quantisation::Nf4, Quantisation::Int8] {
        phase(&format!("generate, {quantisation} weights"), fused, Some(quantisation))?;
    }
    Ok((checks, drift))
}
