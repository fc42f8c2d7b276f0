//! Conversion between floating-point types.

pub(crate) mod reference;

use candle_core::Tensor;

use crate::backend::Engine;
use crate::cpu::TASK_ELEMENTS;
use crate::gpu::{Launch, Source, cuda_source, lanes};
use crate::{Backend, Precision, Result};

const SOURCE: Source = cuda_source!("cast.cu");

impl Backend {
    /// `x` in `precision`, contiguous. It shares `x`'s memory if nothing has to change.
    pub fn cast(&self, x: &Tensor, precision: Precision) -> Result<Tensor> {
        let x = self.contiguous(x)?;
        if x.dtype() == precision.dtype() {
            return Ok(x);
        }
        let output = self.output(x.shape(), precision)?;
        self.copy(&x, &output)?;
        Ok(output)
    }

    /// Overwrites `target` with the values of `source`, rounded to its type.
    pub fn copy(&self, source: &Tensor, target: &Tensor) -> Result<()> {
        let len = source.elem_count();
        let (source, target) = (self.optional(Some(source), len)?, self.optional(Some(target), len)?);
        match &self.engine {
            Engine::Cpu(simd) => {
                simd.map(
                    len,
                    TASK_ELEMENTS,
                    #[inline(always)]
                    |range| {
                        let mut values = vec![0.0; range.len()];
                        source.read(range.start, &mut values);
                        target.write(range.start, &values);
                    },
                );
                Ok(())
            }
            Engine::Gpu(gpu) => {
                let lanes = lanes(4, len, &[source, target]);
                let launch = Launch::new(&SOURCE, "cast").constant("LANES", lanes).threads_for(len / lanes);
                gpu.launch(&launch, &[&source, &target])
            }
        }
    }
}
