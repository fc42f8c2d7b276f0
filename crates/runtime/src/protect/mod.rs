//! Protection for models written in ordinary candle.
//!
//! `Tensor::matmul` has no hook, so protection comes by module. [`Runtime::safe_target`](crate::Runtime::safe_target)
//! probes candle's own route and picks a type and device that work. [`Protected`] builds any module there and moves it
//! to f32 if its output is not finite. [`Linear`] replaces `candle_nn::Linear` and gets the whole ladder and the spot
//! checks, in training too.

mod linear;
mod module;

pub use linear::Linear;
pub use module::{Protected, Target};
