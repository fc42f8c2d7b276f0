//! How far each module's output is from what it would be in f32.

use std::sync::atomic::Ordering;

use candle_core::Tensor;
use serde::Serialize;

use crate::runtime::lock;
use crate::{Precision, Result, Runtime, Site};

/// Values kept of each output.
const SAMPLE: usize = 1 << 15;

/// The first output of each module, in the order they ran.
pub(crate) type Recording = Vec<Output>;
type Output = (Site, Vec<f32>);

/// One module's distance from f32, which includes what the modules before it added.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Drift {
    /// The module's path.
    pub site: String,
    /// The type that it computed in.
    pub dtype: Precision,
    /// The norm of the difference over the norm of the f32 output.
    pub error: f64,
}

impl Runtime {
    /// Runs `forward` under the current policy and again wholly in f32, and compares the modules' outputs.
    pub fn drift(&self, mut forward: impl FnMut() -> Result<()>) -> Result<Vec<Drift>> {
        let recording = &self.0.passes.recording;
        let mut record = |all_in_f32: bool| {
            self.0.all_in_f32.store(all_in_f32, Ordering::Relaxed);
            let outcome = self.guard().run(|| {
                *lock(recording) = Some(Vec::new());
                forward()
            });
            self.0.all_in_f32.store(false, Ordering::Relaxed);
            let outputs = lock(recording).take().unwrap_or_default();
            outcome.map(|()| outputs)
        };
        let (outputs, references) = (record(false)?, record(true)?);
        let norm =
            |values: &mut dyn Iterator<Item = f32>| values.map(|value| f64::from(value).powi(2)).sum::<f64>().sqrt();
        let drift = |((site, got), (_, wanted)): (&Output, &Output)| Drift {
            site: site.path().into(),
            dtype: site.precision(),
            error: norm(&mut got.iter().zip(wanted).map(|(got, wanted)| got - wanted))
                / norm(&mut wanted.iter().copied()).max(1e-30),
        };
        Ok(outputs.iter().zip(&references).map(drift).collect())
    }
}

impl Site {
    /// Keeps part of `output` if drift is being measured.
    pub(crate) fn observe(&self, output: &Tensor) -> Result<()> {
        if let Some(recording) = lock(&self.runtime.0.passes.recording).as_mut()
            && !recording.iter().any(|(site, _)| site.path() == self.path())
        {
            let sample = output.flatten_all()?.narrow(0, 0, output.elem_count().min(SAMPLE))?;
            recording.push((self.clone(), self.runtime.0.backend.download(&sample)?));
        }
        Ok(())
    }
}
