//! How far each module's output is from what it would be in f32.

use serde::Serialize;

use crate::pass::Observation;
use crate::runtime::Runtime;
use crate::site::Site;
use crate::{Precision, Result};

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
        let outputs = self.observe(false, &mut forward)?;
        let references = self.observe(true, &mut forward)?;
        let drift = |(output, reference): (Observation, Observation)| {
            let site = Site { runtime: self.clone(), policy: output.site };
            let differences = output.values.iter().zip(&reference.values).map(|(got, wanted)| got - wanted);
            let error = norm(differences) / norm(reference.values.iter().copied()).max(1e-30);
            Drift { site: site.path().into(), dtype: site.precision(), error }
        };
        Ok(outputs.into_iter().zip(references).map(drift).collect())
    }

    /// The first output of each module, in the order they ran.
    fn observe(&self, all_in_f32: bool, forward: &mut dyn FnMut() -> Result<()>) -> Result<Vec<Observation>> {
        let passes = &self.0.passes;
        self.guard().run(|| {
            passes.with(|pass| {
                pass.all_in_f32 = all_in_f32;
                pass.observations = Some(Vec::new());
            });
            let outcome = forward();
            let observations = passes.with(|pass| {
                pass.all_in_f32 = false;
                pass.observations.take()
            });
            outcome.map(|()| observations.flatten().unwrap_or_default())
        })
    }
}

fn norm(values: impl Iterator<Item = f32>) -> f64 {
    values.map(|value| f64::from(value).powi(2)).sum::<f64>().sqrt()
}
