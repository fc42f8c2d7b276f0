//! Batched products of any size.

use candle_core::Tensor;
use sconce_kernels::ops::gemm::Gemm;

use super::MAX_MATRICES;
use crate::pass::Direction;
use crate::site::Site;
use crate::{Precision, Result};

impl Site {
    /// The f32 `a b` for `[batch, m, k]` and `[batch, k, n]`, which may be transposed views.
    pub(crate) fn matmul(&self, a: &Tensor, b: &Tensor, direction: Direction) -> Result<Tensor> {
        self.labelled(|_| {
            let a = self.operand(a)?;
            let b = self.operand(b)?;
            let (batch, m, _) = a.dims3()?;
            let c = self.unfilled((batch, m, b.dim(2)?), Precision::F32)?;
            for first in (0..batch).step_by(MAX_MATRICES) {
                let part = |matrices: &Tensor| matrices.narrow(0, first, MAX_MATRICES.min(batch - first));
                self.gemm(Gemm::new(&part(&a)?, &part(&b)?, &part(&c)?), [true; 3], direction)?;
            }
            self.observe(&c)?;
            Ok(c)
        })
    }

    /// `matrices` in this module's type. A transposed view stays one, since every route takes those.
    pub(crate) fn operand(&self, matrices: &Tensor) -> Result<Tensor> {
        let transposed = matrices.t()?;
        if !matrices.is_contiguous() && transposed.is_contiguous() {
            return Ok(self.backend().cast(&transposed, self.precision())?.t()?);
        }
        self.backend().cast(matrices, self.precision())
    }
}
