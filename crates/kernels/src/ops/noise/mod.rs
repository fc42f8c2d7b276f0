//! Gaussian noise that depends on a seed for each sample, and not on the device or the batch.

pub(crate) mod reference;

use candle_core::Tensor;

use crate::backend::Engine;
use crate::cpu::TASK_ELEMENTS;
use crate::gpu::{Launch, Source, cuda_source};
use crate::memory::Buffer;
use crate::rng::{draw, normal_from};
use crate::{Backend, Error, Precision, Result};

const SOURCE: Source = cuda_source!("noise.cu");

impl Backend {
    /// `x` plus noise, in `precision`. `x` is cut into equal parts, one for each f32 `sigmas` and u32 `seeds` entry.
    pub fn add_noise(&self, x: &Tensor, sigmas: &Tensor, seeds: &Tensor, precision: Precision) -> Result<Tensor> {
        let (len, samples) = (x.elem_count(), sigmas.elem_count());
        if !len.is_multiple_of(samples) {
            return Err(Error::input(format!("cannot cut {len} values into {samples} samples")));
        }
        let (each, output) = (len / samples.max(1), self.output(x.shape(), precision)?);
        let (x, y) = (self.optional(Some(x), len)?, Buffer::of(&output)?);
        let (sigmas, seeds) = (self.f32_buffer(sigmas, samples)?, self.indices(seeds, samples)?);
        match &self.engine {
            Engine::Cpu(simd) => {
                simd.map(
                    len,
                    TASK_ELEMENTS,
                    #[inline(always)]
                    |range| {
                        let mut values = vec![0.0; range.len()];
                        x.read(range.start, &mut values);
                        for (value, index) in values.iter_mut().zip(range.clone()) {
                            let bits = draw(seeds.index(index / each) as u64, (index % each) as u64);
                            *value += sigmas.get(index / each) * normal_from(bits);
                        }
                        y.write(range.start, &values);
                    },
                );
            }
            Engine::Gpu(gpu) => {
                gpu.launch(&Launch::new(&SOURCE, "add_noise").threads_for(len), &[&x, &sigmas, &seeds, &y, &each])?
            }
        }
        Ok(output)
    }
}
