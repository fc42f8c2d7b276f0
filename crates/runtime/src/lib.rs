//! Devices, GEMM probing, precision policy, launch-safe batches and weight files for candle.

pub mod gguf;
pub mod placement;
pub mod sanitize;
pub mod stream;
pub mod weights;

pub use sconce_kernels::{Error, ErrorKind, Result, Rng};
