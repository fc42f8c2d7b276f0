//! Weights and gradients in flat buffers, so that one kernel updates them all and a few messages sum them.

mod gradients;
mod layout;
mod shared;
mod weights;

pub use gradients::Gradients;
pub use layout::{Init, Layout, Parameter, Spec};
pub use shared::SharedWeights;
pub use weights::Weights;
