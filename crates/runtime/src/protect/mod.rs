//! Protection for models written in ordinary candle.
//!
//! `Tensor::matmul` has no hook, so protection comes by module. [`Runtime::safe_target`](crate::Runtime::safe_target)
//! probes candle's own route and picks a type and device that work. [`Protected`] builds any module there and moves it
//! to f32 if its output is not finite. The layers of [`nn`](crate::nn) replace candle's, and get the whole ladder and
//! the spot checks, in training too.

mod converted;
mod module;
mod target;

use candle_core::{DType, Tensor};

#[doc(no_inline)]
pub use crate::nn::Linear;
pub use module::Protected;
pub use target::Target;

use crate::site::Site;
use crate::{Error, ErrorKind, Result};

impl Site {
    /// Converts the finite f32 result `what` to the caller's type, and fails if it does not fit.
    pub(crate) fn narrow(&self, what: &str, result: &Tensor, dtype: DType) -> Result<Tensor> {
        let narrowed = result.to_dtype(dtype)?;
        if matches!(dtype, DType::F16 | DType::BF16) && !self.summary(&narrowed)?.largest.is_finite() {
            let message = format!("{what} of {} is too large for {}", self.path(), dtype.as_str());
            return Err(Error::new(ErrorKind::NonFinite, message).advise("Keep its inputs and weights in f32"));
        }
        Ok(narrowed)
    }
}
