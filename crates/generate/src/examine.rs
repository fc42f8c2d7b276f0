//! `doctor`'s phases for a language model: short generations, held against the same weights in f32.

use sconce_models::qwen3::Quantisation;
use sconce_runtime::doctor::{Check, Status};
use sconce_runtime::{AttentionMode, Drift, ErrorKind, Result, Runtime, RuntimeOptions};

use crate::{LanguageModel, ModelFiles, Settings};

const PROMPT: &str = "A sconce is a lamp that is fixed to a wall. It lights the room, and";
const TOKENS: usize = 16;
/// Rounding to bf16 moves a log-probability by a few hundredths, and a wrong product by whole units.
const MAX_MEAN_ERROR: f64 = 0.2;

impl ModelFiles {
    /// Generates with each kind of attention and each quantisation. `fused` was opened from `options` with fused attention.
    #[doc(hidden)]
    pub fn examine(&self, options: &RuntimeOptions, fused: &Runtime) -> Result<(Vec<Check>, Vec<Drift>)> {
        let (mut checks, mut drift) = (Vec::new(), Vec::new());
        let mut phase = |name: &str, runtime: &Runtime, quantisation: Option<Quantisation>| {
            let row = |status, error| Check::new(name, runtime.precision(), status, error);
            checks.push(match self.load(runtime, quantisation).and_then(|model| model.examine(name)) {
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
}

impl LanguageModel {
    /// Generates a few tokens and scores them again wholly in f32. Returns a row called `name` for `doctor`'s table, and
    /// each module's drift.
    fn examine(&self, name: &str) -> Result<(Check, Vec<Drift>)> {
        let (runtime, prompt) = (self.network().runtime(), self.files().encode_raw(PROMPT)?);
        let output =
            self.generate(vec![prompt], &Settings { max_tokens: TOKENS, ..Settings::default() })?.finish()?.remove(0);
        let (tokens, mut exact) = ([&output.prompt_tokens[..], &output.tokens].concat(), Vec::new());
        // The last call is the one in f32.
        let drift = runtime.drift(|| self.logprobs(&tokens).map(|logprobs| exact = logprobs))?;
        let errors =
            output.logprobs.iter().rev().zip(exact.iter().rev()).map(|(got, exact)| (f64::from(*got) - exact).abs());
        let error = errors.sum::<f64>() / output.tokens.len() as f64;

        let (report, gib) = (runtime.report(), self.network().weight_bytes() as f64 / f64::from(1 << 30));
        let (count, fallbacks, pinned) = (output.tokens.len(), report.fallbacks.len(), report.pinned.len());
        let detail = format!(
            "{count} tokens, log-probabilities {error:.1e} from f32, {gib:.2} GiB, {fallbacks} fallbacks, {pinned} pinned"
        );
        let status = if error <= MAX_MEAN_ERROR { Status::Pass } else { Status::Fail };
        Ok((Check::new(name, report.dtype, status, detail), drift))
    }
}
