//! Linear layers: the forward product and both gradients.

use candle_core::Tensor;
use sconce_kernels::ops::columns::Sink;
use sconce_kernels::ops::gemm::Gemm;

use crate::guard::Direction::{Backward, Forward};
use crate::{Precision, Result, Site};

/// What the backward pass of a linear layer should produce.
#[derive(Clone, Copy)]
pub struct LinearGradients<'a> {
    /// Gets the weight's gradient.
    pub weight: Option<&'a Sink>,
    /// The type that the input's producer computes in, if it wants a gradient.
    pub input: Option<Precision>,
}

impl Site {
    /// `x weightᵀ + bias` for a matrix `x`, to be read by a module that computes in `consumer`.
    pub fn linear(&self, x: &Tensor, weight: &Tensor, bias: Option<&Tensor>, consumer: Precision) -> Result<Tensor> {
        self.labelled(|backend| {
            let (precision, output) = (self.precision(), self.output_for(consumer));
            let (x, weight) = (backend.cast(x, precision)?, backend.cast(weight, precision)?);
            let bias = bias.map(|bias| backend.cast(bias, output)).transpose()?;
            let y = backend.output((x.dims2()?.0, weight.dims2()?.0), output)?;
            self.gemm(Gemm { bias: bias.as_ref(), ..Gemm::new(&x, &weight.t()?, &y) }, [true, false, false], Forward)?;
            self.observe(&y).map(|()| y)
        })
    }

    /// The gradients of [`Self::linear`] but for the bias's, which is the column sums of `gradient`.
    pub fn linear_backward(
        &self,
        gradient: &Tensor,
        x: &Tensor,
        weight: &Tensor,
        wanted: LinearGradients,
    ) -> Result<Option<Tensor>> {
        self.labelled(|backend| {
            let precision = self.precision();
            let x_gradient =
                wanted.input.map(|producer| backend.output(x.shape(), self.output_for(producer))).transpose()?;
            let gradient = backend.cast(gradient, precision)?;
            if let Some(sink) = wanted.weight {
                let (transposed, x) = (gradient.t()?, backend.cast(x, precision)?);
                let gemm = Gemm { accumulate: sink.accumulate, ..Gemm::new(&transposed, &x, &sink.tensor) };
                self.gemm(gemm, [false, false, true], Backward)?;
            }
            // Last, so that it is still in cache for the kernel that reads it.
            if let Some(x_gradient) = &x_gradient {
                self.gemm(
                    Gemm::new(&gradient, &backend.cast(weight, precision)?, x_gradient),
                    [true, false, false],
                    Backward,
                )?;
            }
            Ok(x_gradient)
        })
    }
}
