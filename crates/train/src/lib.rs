//! Trains and evaluates Sconce's image decoders.
//!
//! [`Run`] is a whole training job in a folder, [`Trainer`] is one step of it for those who write their own loop, and
//! [`Evaluator`] streams a data set through a model. Everything random is a function of the seed and of a sample's
//! position, so a checkpoint needs no generator state, and no result depends on batching or on worker threads.
//! All three can be shared among [`Ranks`].

#[doc(hidden)]
pub mod bench;
pub mod checkpoint;
mod compare;
pub mod config;
pub mod data;
mod evaluate;
pub mod latents;
mod loss;
pub mod metrics;
pub mod output;
mod run;
mod trainer;

pub use compare::{Compared, Comparison};
pub use evaluate::{
    Decoded, EncodeOptions, Encoded, Evaluated, Evaluation, Evaluator, LatentSummary, ProbeData, ProbeOptions, Probed,
};
pub use loss::{Loss, LossInput};
pub use run::{Progress, Run, RunSummary, Validation};
/// Several processes train one model:
///
/// ```no_run
/// use sconce_train::{Ranks, Run, config::Config};
///
/// let config = Config::from_file("my.toml")?;
/// let ranks = Ranks::for_training(&config)?;
/// let summary = Run::new(config, "runs/mine").ranks(&ranks).train()?;
/// if ranks.is_first() {
///     println!("{:?}", summary.best);
/// }
/// # Ok::<(), sconce_runtime::Error>(())
/// ```
#[doc(inline)]
pub use sconce_fit::Ranks;
pub use trainer::{DiscriminatorStep, Step, Trainer};
