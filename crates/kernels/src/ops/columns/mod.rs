//! Sums over rows, which make the gradients of biases and norms.
//!
//! Kernels leave one partial sum for each group of rows and a second pass adds those in order. There are no atomics, so
//! the result is the same on every run.

pub(crate) mod reference;

use candle_core::Tensor;

use super::gelu::Gelu;
use crate::backend::Engine;
use crate::cpu::math::add_to;
use crate::gpu::{Gpu, Launch, Source, cuda_source, lanes};
use crate::memory::Buffer;
use crate::{Backend, Precision, Result};

const SOURCE: Source = cuda_source!("columns.cu");
/// `ROWS_PER_BLOCK` in the CUDA source.
const ROWS_PER_BLOCK: usize = 64;

/// Where a parameter's gradient goes.
#[derive(Clone, Debug)]
pub struct Sink {
    /// An f32 tensor of the parameter's shape.
    pub tensor: Tensor,
    /// Whether to add to it. Otherwise it is overwritten, and need not be initialised.
    pub accumulate: bool,
}

impl Backend {
    /// The f32 sum of the rows of the matrix `x`.
    pub fn sum_rows(&self, x: &Tensor) -> Result<Tensor> {
        let sink = Sink { tensor: self.output(x.dim(1)?, Precision::F32)?, accumulate: false };
        self.column_sums(x, &sink)?;
        Ok(sink.tensor)
    }

    /// Sums the rows of the matrix `x` into `sink`.
    pub fn column_sums(&self, x: &Tensor, sink: &Sink) -> Result<()> {
        let (rows, width) = x.dims2()?;
        let x = self.optional(Some(x), rows * width)?;
        match &self.engine {
            Engine::Cpu(simd) => {
                let partials = simd.map_rows(
                    rows,
                    width,
                    #[inline(always)]
                    |rows| {
                        let (mut values, mut sums) = (vec![0.0; width], vec![0.0; width]);
                        for row in rows {
                            x.read(row * width, &mut values);
                            add_to(&mut sums, &values);
                        }
                        sums
                    },
                );
                self.finish_on_cpu(&partials, width, &[Some(sink)])
            }
            Engine::Gpu(gpu) => self.sum_columns_on_gpu(
                gpu,
                None,
                [x, Buffer::ABSENT, Buffer::ABSENT, Buffer::ABSENT],
                width,
                Some(sink),
            ),
        }
    }

    /// Runs `columns.cu` over its operands, the first of which is `[rows, width]`. With `gelu` it is that backward pass.
    pub(crate) fn sum_columns_on_gpu(
        &self,
        gpu: &Gpu,
        gelu: Option<Gelu>,
        operands: [Buffer; 4],
        width: usize,
        sink: Option<&Sink>,
    ) -> Result<()> {
        let [first, second, third, fourth] = operands;
        let (rows, lanes) = (first.len / width.max(1), lanes(8, width, &operands));
        let groups = rows.div_ceil(ROWS_PER_BLOCK);
        let partials = self.output((groups, width), Precision::F32)?;
        let launch = Launch::new(&SOURCE, if gelu.is_some() { "gelu_backward" } else { "column_sums" })
            .constant("TANH", usize::from(gelu == Some(Gelu::Tanh)))
            .element("FIRST", first.element)
            .element("REST", if second.is_present() { second.element } else { first.element })
            .constant("LANES", lanes)
            .grid(groups * width.div_ceil(32 * lanes), 256);
        gpu.launch(&launch, &[&first, &second, &third, &fourth, &Buffer::of(&partials)?, &rows, &width])?;
        self.finish_on_gpu(gpu, &partials, width, &[sink])
    }

    /// Adds up partial sums, each of which holds `width` values for every sink in turn.
    pub(crate) fn finish_on_cpu(&self, partials: &[Vec<f32>], width: usize, sinks: &[Option<&Sink>]) -> Result<()> {
        for (position, sink) in sinks.iter().enumerate() {
            let Some(sink) = sink else { continue };
            let target = self.f32_buffer(&sink.tensor, width)?;
            let mut totals = if sink.accumulate { target } else { Buffer::ABSENT }.to_vec_or(0.0, width);
            partials.iter().for_each(|partial| add_to(&mut totals, &partial[position * width..]));
            target.write(0, &totals);
        }
        Ok(())
    }

    /// [`Self::finish_on_cpu`] for up to three sinks, with the partial sums as the rows of a matrix.
    pub(crate) fn finish_on_gpu(
        &self,
        gpu: &Gpu,
        partials: &Tensor,
        width: usize,
        sinks: &[Option<&Sink>],
    ) -> Result<()> {
        const FINISH: Source = cuda_source!("finish.cu");
        if sinks.iter().all(Option::is_none) {
            return Ok(());
        }
        let (mut targets, mut accumulating) = ([Buffer::ABSENT; 3], 0usize);
        for (position, sink) in sinks.iter().enumerate() {
            targets[position] = self.optional_f32(sink.map(|sink| &sink.tensor), width)?;
            accumulating |= usize::from(sink.is_some_and(|sink| sink.accumulate)) << position;
        }
        let (groups, stride) = partials.dims2()?;
        let launch = match groups {
            1 => Launch::new(&FINISH, "finish_one_sum").threads_for(stride),
            _ => Launch::new(&FINISH, "finish_sums").grid(stride.div_ceil(32), 1024),
        };
        let [first, second, third] = targets;
        gpu.launch(&launch, &[&Buffer::of(partials)?, &first, &second, &third, &accumulating, &groups, &stride, &width])
    }
}
