//! Internal to Sconce: CPU and CUDA arithmetic.
#![allow(dead_code)]

mod error;
mod rng;

pub use error::{Error, ErrorKind, Result};
pub use rng::Rng;
