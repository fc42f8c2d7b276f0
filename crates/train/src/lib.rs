//! Image data, training, evaluation and checkpoints.

pub mod data;
pub mod metrics;
pub mod output;
