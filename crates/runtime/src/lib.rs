//! Devices, GEMM probing, precision policy, launch-safe batches and weight files for candle.

mod error;
pub mod placement;
pub mod sanitize;
pub mod stream;
pub mod weights;

pub use error::{Error, ErrorKind, Result};
pub use sconce_kernels::Rng;
