//! Trains and evaluates Sconce's image decoders.
//!
//! [`Run`] is a whole training job in a folder, [`Trainer`] is one step of it for those who write their own loop, and
//! [`Evaluator`] streams a data set through a model. Everything random is a function of the seed and of a sample's
//! position, so a checkpoint needs no generator state, and no result depends on batching or on worker threads.
//! All three can be shared among [`Ranks`].

#[doc(hidden)]
pub mod bench;
pub mod checkpoint;
pub mod config;
pub mod data;
mod evaluate;
mod loss;
pub mod metrics;
mod optimizer;
pub mod output;
mod ranks;
mod run;
mod trainer;

pub use evaluate::{Evaluated, Evaluation, Evaluator, LatentSummary};
pub use loss::{Loss, LossInput};
pub use ranks::Ranks;
pub use run::{Progress, Run, RunSummary, Validation};
pub use trainer::{DiscriminatorStep, Step, Trainer};
