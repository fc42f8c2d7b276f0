//! Sconce's own product for 16-bit operands on a GPU. It shares no code with cuBLAS.

use candle_core::Tensor;

use super::{Gemm, Operands};
use crate::gpu::twin::twin;
use crate::gpu::{Argument, Gpu, Launch, Source, cuda_source};
use crate::memory::{Buffer, View};
use crate::{Backend, Precision, Result};

/// A kernel's sizes, as its CUDA source has them.
struct Design {
    source: Source,
    name: &'static str,
    tile: [usize; 2],
    threads: usize,
    shared_bytes: usize,
}

static HOPPER: Design = Design {
    source: cuda_source!("gemm_hopper.cu"),
    name: "gemm_hopper",
    tile: [128, 256],
    threads: 288,
    shared_bytes: (212 << 10) + 64,
};
static PORTABLE: Design = Design {
    source: cuda_source!("gemm_portable.cu"),
    name: "gemm_portable",
    tile: [128, 128],
    threads: 128,
    shared_bytes: 96 << 10,
};
const SUM_SPLITS: Source = cuda_source!("sum_splits.cu");
/// Terms in one step of the sum.
const BOX: usize = 64;
const MAX_SPLITS: usize = 32;

/// Its twin in `product.cuh` explains the fields.
#[derive(Clone, Copy)]
#[repr(C)]
struct Product<'a> {
    a: View<'a>,
    b: View<'a>,
    c: View<'a>,
    bias: Buffer<'a>,
    k: usize,
    splits: usize,
    steps: usize,
    accumulate: usize,
    aligned: usize,
    alpha: f64,
}

twin!(layout_is_cudas: struct Product as Product in "product.cuh" {
    a, b, c, bias, k, splits, steps, accumulate, aligned, alpha
});

impl Argument for Product<'_> {
    fn describe(&self) -> Option<String> {
        Some(format!("{}x{}x{}", self.c.dims[2], self.c.dims[3], self.k))
    }
}

/// Whether every stored row starts at a multiple of 16 bytes.
fn has_aligned_rows(view: &View) -> bool {
    let View { buffer, dims, strides } = view.as_stored();
    let is_aligned = |axis: usize| dims[axis] == 1 || (strides[axis] * buffer.element.bytes()).is_multiple_of(16);
    buffer.allows_lanes(8) && (0..3).all(is_aligned)
}

/// The steps of the sum that one block takes. Too few tiles leave a GPU idle, so then several blocks share each.
fn steps_per_block(tiles: usize, steps: usize, resident_blocks: usize) -> usize {
    // In the time of a step: what a tile costs to store, and what a wave of partial tiles costs to add up.
    const STORING: usize = 4;
    const ADDING: usize = 8;
    let time = |share: &usize| {
        let blocks = tiles * steps.div_ceil(*share);
        let adding = if *share < steps { ADDING + ADDING * blocks / resident_blocks } else { 0 };
        blocks.div_ceil(resident_blocks) * (share + STORING) + adding
    };
    (1..=MAX_SPLITS).map(|splits| steps.div_ceil(splits)).min_by_key(time).unwrap_or(steps)
}

impl Backend {
    pub(super) fn gemm_on_tensor_cores(&self, gpu: &Gpu, gemm: Gemm) -> Result<()> {
        let a = self.with_aligned_rows(gemm.a)?;
        let b = self.with_aligned_rows(gemm.b)?;
        let operands = self.operands(Gemm { a: &a, b: &b, ..gemm })?;
        let Operands { a, b, c, bias, .. } = operands;
        let [_, _, m, n] = c.dims;
        let k = a.dims[3];
        let whole = Product {
            a: a.as_stored(),
            b: b.as_stored(),
            c,
            bias,
            k,
            splits: 1,
            steps: k.div_ceil(BOX),
            accumulate: gemm.accumulate.into(),
            aligned: (has_aligned_rows(&c) && bias.allows_lanes(8)).into(),
            alpha: gemm.alpha.into(),
        };

        let on_hopper = gpu.runs_hopper_kernels() && c.matrices() == 1;
        let design = if on_hopper { &HOPPER } else { &PORTABLE };
        let tiles = m.div_ceil(design.tile[0]) * n.div_ceil(design.tile[1]) * c.matrices();
        let kernel = |output: &View| {
            Launch::new(&design.source, design.name)
                .element("ELEMENT", a.buffer.element)
                .element("OUTPUT", output.buffer.element)
                .constant("A_BY_TERM", a.is_transposed().into())
                .constant("B_BY_TERM", (!b.is_transposed()).into())
                .grid(tiles, design.threads)
                .shared_bytes(design.shared_bytes)
        };
        let resident_blocks = gpu.resident_blocks(&kernel(&c))?;
        let multiply = |product: &Product| {
            let blocks = tiles * product.splits;
            if !on_hopper {
                return gpu.launch(&kernel(&product.c).blocks(blocks), &[product]);
            }
            let [a, b] = [product.a, product.b].map(|View { buffer, dims, strides }| {
                gpu.tensor_map(buffer.address, [dims[2], dims[3]], strides[2].next_multiple_of(8), BOX as u32)
            });
            gpu.launch(&kernel(&product.c).blocks(blocks.min(resident_blocks)), &[&a?, &b?, product])
        };

        let steps = steps_per_block(tiles, whole.steps, resident_blocks);
        if steps == whole.steps || c.matrices() > 1 {
            return multiply(&whole);
        }
        let splits = whole.steps.div_ceil(steps);
        let parts = self.output((splits, m, n.next_multiple_of(8)), Precision::F32)?.narrow(2, 0, n)?;
        let parts = self.view(&parts)?;
        let unfinished = Product { bias: Buffer::ABSENT, accumulate: 0, aligned: 1, alpha: 1.0, ..whole };
        multiply(&Product { c: parts, splits, steps, ..unfinished })?;
        let launch = Launch::new(&SUM_SPLITS, "sum_splits").element("OUTPUT", c.buffer.element);
        gpu.launch(&launch.threads_for(m * n.div_ceil(8)), &[&whole, &parts])
    }

    /// `operand`, or a copy with padded rows if the kernels' loads could not take it.
    fn with_aligned_rows(&self, operand: &Tensor) -> Result<Tensor> {
        let view = self.view(operand)?;
        if has_aligned_rows(&view) {
            return Ok(operand.clone());
        }
        let [outer, inner, rows, columns] = view.as_stored().dims;
        let padded = self.output((outer, inner, rows, columns.next_multiple_of(8)), Precision::of(operand)?)?;
        let stored = padded.narrow(3, 0, columns)?;
        let copy = if view.is_transposed() { stored.t()? } else { stored };
        self.copy_strided(operand, &copy)?;
        Ok(copy)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_products_with_too_few_tiles_for_their_last_wave_are_split() {
        // ViT-XL's forward product, and then a weight's gradient whose 135 tiles would take two waves.
        assert_eq!(steps_per_block(129 * 14, 18, 132), 18);
        assert!(steps_per_block(135, 257, 132) <= 129);
        assert_eq!(steps_per_block(1, 1, 132), 1);
    }
}
