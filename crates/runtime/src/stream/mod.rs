//! Batches that are safe to launch, whatever size was asked for.
//!
//! A batch can be too large in three ways. A launch past the grid limit is refused and an allocation past the free
//! memory fails; both can be retried with fewer samples. A tensor past 2³¹ elements makes candle's CUDA kernels hang
//! or return wrong numbers, which no retry can see. So the size is planned first, from the device's [`Limits`] and the
//! model's [`Footprint`], and retrying is only the safety net.
//!
//! [`Streamer`] does all of this for any candle model or closure. [`BatchPlan`] is the planner alone, for a loop of
//! your own.

mod chunks;
#[cfg(feature = "cuda")]
mod cuda;
mod host_memory;
mod limits;
mod measure;
mod metrics;
mod plan;
mod streamer;
#[cfg(test)]
mod tests;

pub use limits::{Footprint, Limits};
pub use metrics::RegressionMetrics;
#[doc(hidden)]
pub use metrics::Sums;
pub use plan::{BatchPlan, Bound};
pub use streamer::{StreamReport, Streamer};
