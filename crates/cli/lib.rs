//! Trains and evaluates ViT-MAE decoders and runs Qwen3 on candle, with the right answer on whatever machine it lands on.
//!
//! This crate is the `sconce` command, and one name for the crates beneath it. Each can be used without the others
//! above it.

pub use candle_core as candle;
pub use sconce_generate as generate;
pub use sconce_models as models;
pub use sconce_runtime as runtime;
pub use sconce_runtime::{Error, ErrorKind, Result, Runtime};
pub use sconce_train as train;
