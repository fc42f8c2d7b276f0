//! Sconce's arithmetic. Internal: depend on `sconce-runtime`, which guards these kernels and keeps its API stable.
//!
//! Each op lives in one folder of [`ops`], with its CPU code, its CUDA source and a plain f64 reference. Ops take and
//! return candle tensors, and do their arithmetic in f32 whatever the tensors' type. CUDA sources are compiled by NVRTC
//! for the device at hand. Without the `cuda` feature the GPU type has no values, so launch code is still type-checked
//! in every build. [`suite`] lists every kernel once, for the start-up probe, the tests and the sanitizer runs.

mod backend;
mod cpu;
mod failure;
mod flag;
pub mod gpu;
mod memory;
pub mod ops;
mod precision;
mod rng;
pub mod suite;

pub use backend::Backend;
pub use cpu::Simd;
pub use failure::{CannotRecord, RouteFailure};
pub use precision::Precision;
pub use rng::Rng;
use sconce_error::{Error, ErrorKind, Result};
