//! AdamW, the moving average of the weights and their low-precision copy, in one pass over flat buffers.

pub(crate) mod reference;

use candle_core::Tensor;

use crate::backend::Engine;
use crate::cpu::TASK_ELEMENTS;
use crate::gpu::twin::twin;
use crate::gpu::{Argument, Launch, Source, cuda_source, lanes};
use crate::memory::Buffer;
use crate::{Backend, Result};

const SOURCE: Source = cuda_source!("adamw.cu");

/// The settings of one update, with PyTorch's meaning.
#[derive(Clone, Copy, Debug)]
pub struct AdamW {
    /// The learning rate.
    pub rate: f64,
    /// The decay of the first and second moments.
    pub betas: [f64; 2],
    /// Added to the root of the second moment.
    pub epsilon: f64,
    /// Decoupled weight decay.
    pub weight_decay: f64,
    /// The number of this update, from 1.
    pub step: u64,
    /// Multiplies the gradients first, which undoes a loss scale and clips.
    pub gradient_scale: f64,
    /// The share of the old average that is kept.
    pub average_decay: f64,
}

/// The buffers of an update, all of one length and f32 but for `copy`.
#[derive(Clone, Copy)]
pub struct AdamWBuffers<'a> {
    /// The master weights.
    pub weights: &'a Tensor,
    /// Their gradients.
    pub gradients: &'a Tensor,
    /// The first and second moments.
    pub moments: [&'a Tensor; 2],
    /// The moving average of the weights.
    pub average: Option<&'a Tensor>,
    /// Gets the new weights, rounded.
    pub copy: Option<&'a Tensor>,
    /// How many of the first weights are decayed.
    pub decayed: usize,
}

/// Worked out in f64 on the host, as PyTorch does. Its twin is in the CUDA source.
#[repr(C)]
struct Coefficients {
    gradient_scale: f32,
    first_share: f32,
    second_share: f32,
    step_size: f32,
    second_correction: f32,
    epsilon: f32,
    kept: f32,
    average_share: f32,
}

twin!(layout_is_cudas: struct Coefficients as Coefficients in "adamw.cu" {
    gradient_scale, first_share, second_share, step_size, second_correction, epsilon, kept, average_share
});

impl Argument for Coefficients {}

/// The values that the CPU updates at once. So few stay in registers, and all buffers stream from memory side by side.
const BLOCK: usize = 16;

struct State<'a> {
    weights: Buffer<'a>,
    gradients: Buffer<'a>,
    first: Buffer<'a>,
    second: Buffer<'a>,
    average: Buffer<'a>,
    copy: Buffer<'a>,
    decayed: usize,
}

impl State<'_> {
    /// The `N` values from `start` on.
    #[inline(always)]
    fn update<const N: usize>(&self, c: &Coefficients, start: usize) {
        let mut weights = self.weights.read_f32::<N>(start);
        let gradients = self.gradients.read_f32::<N>(start);
        let mut first = self.first.read_f32::<N>(start);
        let mut second = self.second.read_f32::<N>(start);
        let decayed = self.decayed.saturating_sub(start).min(N) as u32;
        for lane in 0..N {
            let gradient = gradients[lane] * c.gradient_scale;
            first[lane] += (gradient - first[lane]) * c.first_share;
            second[lane] += (gradient * gradient - second[lane]) * c.second_share;
            weights[lane] *= if (lane as u32) < decayed { c.kept } else { 1.0 };
            weights[lane] -= c.step_size * first[lane] / (second[lane].sqrt() * c.second_correction + c.epsilon);
        }
        self.weights.write_f32(start, weights);
        self.first.write_f32(start, first);
        self.second.write_f32(start, second);
        if self.copy.is_present() {
            self.copy.write(start, &weights);
        }
        if self.average.is_present() {
            let mut average = self.average.read_f32::<N>(start);
            for (average, weight) in average.iter_mut().zip(weights) {
                *average += (weight - *average) * c.average_share;
            }
            self.average.write_f32(start, average);
        }
    }
}

impl Backend {
    /// Applies one update.
    pub fn adamw(&self, settings: AdamW, buffers: AdamWBuffers) -> Result<()> {
        let [first_correction, second_correction] = settings.betas.map(|beta| 1.0 - beta.powf(settings.step as f64));
        let c = Coefficients {
            gradient_scale: settings.gradient_scale as f32,
            first_share: (1.0 - settings.betas[0]) as f32,
            second_share: (1.0 - settings.betas[1]) as f32,
            step_size: (settings.rate / first_correction) as f32,
            second_correction: (1.0 / second_correction.sqrt()) as f32,
            epsilon: settings.epsilon as f32,
            kept: (1.0 - settings.rate * settings.weight_decay) as f32,
            average_share: (1.0 - settings.average_decay) as f32,
        };
        let (len, decayed) = (buffers.weights.elem_count(), buffers.decayed);
        let (weights, gradients) = (self.f32_buffer(buffers.weights, len)?, self.f32_buffer(buffers.gradients, len)?);
        let (first, second) = (self.f32_buffer(buffers.moments[0], len)?, self.f32_buffer(buffers.moments[1], len)?);
        let (average, copy) = (self.optional_f32(buffers.average, len)?, self.optional(buffers.copy, len)?);
        match &self.engine {
            Engine::Cpu(simd) => {
                let state = State { weights, gradients, first, second, average, copy, decayed };
                simd.map(
                    len,
                    4 * TASK_ELEMENTS,
                    #[inline(always)]
                    |range| {
                        let whole = range.start + range.len() / BLOCK * BLOCK;
                        for start in (range.start..whole).step_by(BLOCK) {
                            state.update::<BLOCK>(&c, start);
                        }
                        for start in whole..range.end {
                            state.update::<1>(&c, start);
                        }
                    },
                );
                Ok(())
            }
            Engine::Gpu(gpu) => {
                let lanes = lanes(4, len, &[weights, gradients, first, second, average, copy]);
                let launch = Launch::new(&SOURCE, "adamw").constant("LANES", lanes).threads_for(len / lanes);
                gpu.launch(&launch, &[&weights, &gradients, &first, &second, &average, &copy, &decayed, &c])
            }
        }
    }
}
