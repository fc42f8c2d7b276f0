//! Internal to Sconce: CPU and CUDA arithmetic.
#![allow(dead_code)]

mod rng;

pub use rng::Rng;
