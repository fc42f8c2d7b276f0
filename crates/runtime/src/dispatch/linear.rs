//! Linear layers: the forward product and both gradients.

use candle_core::Tensor;
use sconce_kernels::ops::columns::Sink;
use sconce_kernels::ops::gemm::Gemm;

use crate::pass::Direction::{Backward, Forward};
use crate::site::Site;
use crate::{Precision, Result};

impl Site {
    /// `x weightᵀ + bias` for a matrix `x`, to be read by a module that computes in `consumer`.
    pub fn linear(&self, x: &Tensor, weight: &Tensor, bias: Option<&Tensor>, consumer: Precision) -> Result<Tensor> {
        self.labelled(|backend| {
            let (precision, output) = (self.precision(), self.output_for(consumer));
            let (x, weight) = (backend.cast(x, precision)?, backend.cast(weight, precision)?);
            let bias = bias.map(|bias| backend.cast(bias, output)).transpose()?;
            let y = self.unfilled((x.dims2()?.0, weight.dims2()?.0), output)?;
            self.gemm(Gemm { bias: bias.as_ref(), ..Gemm::new(&x, &weight.t()?, &y) }, [true, false, false], Forward)?;
            self.observe(&y).map(|()| y)
        })
    }

    /// The gradient of `x` in [`Self::linear`], for a producer that computes in `producer`.
    pub fn linear_input_gradient(&self, gradient: &Tensor, weight: &Tensor, producer: Precision) -> Result<Tensor> {
        self.labelled(|backend| {
            let precision = self.precision();
            let (gradient, weight) = (backend.cast(gradient, precision)?, backend.cast(weight, precision)?);
            let result = self.unfilled((gradient.dims2()?.0, weight.dims2()?.1), self.output_for(producer))?;
            self.gemm(Gemm::new(&gradient, &weight, &result), [true, false, false], Backward).map(|()| result)
        })
    }

    /// The gradient of `weight` in [`Self::linear`]. That of the bias is the column sums of `gradient`.
    pub fn linear_weight_gradient(&self, gradient: &Tensor, x: &Tensor, sink: &Sink) -> Result<()> {
        self.labelled(|backend| {
            let precision = self.precision();
            let (transposed, x) = (backend.cast(gradient, precision)?.t()?, backend.cast(x, precision)?);
            let gemm = Gemm { accumulate: sink.accumulate, ..Gemm::new(&transposed, &x, &sink.tensor) };
            self.gemm(gemm, [false, false, true], Backward)
        })
    }
}
