//! The norm and the largest magnitude of a tensor: how gradients are clipped and non-finite values are found.

pub(crate) mod reference;

use candle_core::Tensor;

use crate::backend::Engine;
use crate::cpu::TASK_ELEMENTS;
use crate::cpu::math::{max_of, sum_of};
use crate::gpu::{Launch, Source, cuda_source, lanes};
use crate::memory::Buffer;
use crate::{Backend, Precision, Result};

const SOURCE: Source = cuda_source!("summary.cu");
const MAX_BLOCKS: usize = 1024;

/// The size of a tensor's values.
#[derive(Clone, Copy, Debug)]
pub struct Summary {
    /// The Euclidean norm.
    pub norm: f64,
    /// The largest magnitude, which is infinite if any value is NaN.
    pub largest: f32,
}

impl Backend {
    /// Summarises `x`, and waits for the device.
    pub fn summary(&self, x: &Tensor) -> Result<Summary> {
        let (x, len) = (self.contiguous(x)?, x.elem_count());
        let x = self.optional(Some(&x), len)?;
        let partials = match &self.engine {
            Engine::Cpu(simd) => simd
                .map(
                    len,
                    TASK_ELEMENTS,
                    #[inline(always)]
                    |range| {
                        let values = x.widened(range.start, range.len());
                        [
                            sum_of(&values, |x| x * x),
                            max_of(&values, |x| if x.is_nan() { f32::INFINITY } else { x.abs() }),
                        ]
                    },
                )
                .concat(),
            Engine::Gpu(gpu) => {
                let lanes = lanes(4, len, &[x]);
                let blocks = len.div_ceil(256 * lanes).min(MAX_BLOCKS);
                let partials = self.output(2 * blocks, Precision::F32)?;
                let launch = Launch::new(&SOURCE, "summary").element("INPUT", x.element).constant("LANES", lanes);
                gpu.launch(&launch.blocks(blocks), &[&x, &Buffer::of(&partials)?])?;
                self.download(&partials)?
            }
        };
        let (partials, _) = partials.as_chunks();
        Ok(Summary {
            norm: partials.iter().map(|[squares, _]| f64::from(*squares)).sum::<f64>().sqrt(),
            largest: partials.iter().fold(0.0, |largest, [_, block]| block.max(largest)),
        })
    }
}
