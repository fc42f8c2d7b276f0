//! The one dispatch that every matrix product goes through.
//!
//! [`rung`] is the state machine. Each other file offers it one kind of rung, and says what to do if that is refused.
//!
//! A shape is probed when a model first multiplies it, so no list of shapes can fall out of step with the models. If
//! that pins a module halfway through a pass, the pass goes on to find every other such module, and the guard redoes it.

pub(crate) mod attention;
mod causal;
mod convolution;
mod experts;
mod fused_attention;
mod gelu;
mod gemm;
mod linear;
mod matmul;
pub(crate) mod project;
pub(crate) mod replay;
mod rung;

use candle_core::{Shape, Tensor};

use crate::site::Site;
use crate::{Precision, Result};

/// The most matrices in one batched product. Libraries put the batch on an axis of the grid that ends here.
const MAX_MATRICES: usize = 65_535;
/// The largest finite f16.
const F16_MAX: f32 = 65_504.0;
/// A bound on a sum above which it may overflow f32 or bf16.
const F32_LIMIT: f64 = 1e38;

impl Site {
    /// A tensor for the products of one op to fill. Only an op that has filled it may return it.
    pub(crate) fn unfilled(&self, shape: impl Into<Shape>, precision: Precision) -> Result<Tensor> {
        // SAFETY: a product that does not accumulate writes all of its output and reads none of it.
        unsafe { self.backend().uninitialised(shape, precision) }
    }

    fn takes_checksums(&self) -> bool {
        self.runtime.0.passes.with(|pass| pass.checksums) == Some(true)
    }

    fn largest(&self, tensor: &Tensor) -> Result<f32> {
        Ok(self.backend().summary(tensor)?.largest)
    }

    /// What may have left the range of bf16, in sums of so many `terms` of the first two `operands`, plus the third.
    fn out_of_range_in_fused_product(&self, operands: [&Tensor; 3], terms: usize) -> Result<Option<&'static str>> {
        let [x, weight, third] = operands.map(|operand| self.largest(operand).map(f64::from));
        let bound = x? * weight? * terms as f64 + third?;
        if !bound.is_finite() {
            return Ok(Some("input"));
        }
        Ok((bound > F32_LIMIT).then_some("output"))
    }
}
