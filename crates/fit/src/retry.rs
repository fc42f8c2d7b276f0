//! What to change after a pass has failed, so that it may succeed.

use sconce_runtime::stream::BatchPlan;
use sconce_runtime::{Error, ErrorKind, Result, Runtime};

use crate::{LossScale, Ranks};

/// The settings that a step may lower. Every rank gets the same error, and so makes the same change.
pub struct Retry<'a> {
    /// Lowered after an overflow.
    pub loss_scale: &'a mut LossScale,
    /// Its micro-batch is halved when memory runs out or a launch is refused.
    pub plan: &'a mut BatchPlan,
    /// The number of the step.
    pub step: u64,
}

impl Retry<'_> {
    /// Makes the change that `error` calls for, or gives the error back if there is none.
    pub fn after(self, error: Error, ranks: &Ranks, runtime: &Runtime) -> Result<()> {
        match error.kind() {
            ErrorKind::GradientOverflow => self.loss_scale.shrink(),
            ErrorKind::NonFinite => {
                let error = error.within(format!("training diverged at step {}", self.step));
                return Err(error.advise("Lower `optimizer.lr`, or set `optimizer.clip`"));
            }
            _ if self.plan.shrink(&error) => {
                ranks.notify(runtime, format!("trying micro-batches of {} after: {error}", self.plan.batch()));
            }
            _ => return Err(error),
        }
        Ok(())
    }
}
