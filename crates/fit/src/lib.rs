//! One training loop for any model. It knows no images.
//!
//! A [`Task`] has a model and its data, and takes one step at a time. A [`Job`] drives it in a run's [`Folder`]: it
//! decides which steps are spot checked, validates, stops early, writes checkpoints and logs, rolls back after a late
//! fault, and keeps the [`Ranks`] in step.
//!
//! [`autograd`] is the task for users' own models, and the only part that `sconce::fit` shows.

pub mod autograd;
pub mod checkpoint;
mod folder;
mod job;
mod optimizer;
mod ranks;
mod resume;
mod retry;
pub mod settings;
mod snapshot;
mod task;
mod tensorboard;

pub use folder::{Folder, Lock};
pub use job::{Event, Job, Options, Outcome};
pub use optimizer::{LossScale, Optimizer};
#[cfg(feature = "testing")]
pub use ranks::testing::on_threads;
pub use ranks::{RankSettings, Ranks, Reducer};
pub use resume::{inherit_pins, note_changed_average};
pub use retry::Retry;
pub use snapshot::{NetworkState, Snapshot};
pub use task::{Picture, Scores, StepFigures, Task};
