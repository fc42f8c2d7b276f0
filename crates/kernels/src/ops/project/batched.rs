//! How Hopper's kernel for a batch of tokens shares a projection out.

use super::{Operands, ProjectionShape, UNIT};
use crate::Result;
use crate::gpu::{Gpu, Launch, Source, cuda_source, lanes};

const SOURCE: Source = cuda_source!("batched.cu");
/// `BOX` there.
const TILE_TOKENS: usize = 64;
/// With more tokens the arithmetic counts, and the library is as fast.
const MAX_TOKENS: usize = 3 * TILE_TOKENS;
/// Up to here it keeps its products for the checksum. With more tokens, writing them would cost more than a gate saves.
pub(super) const MAX_KEPT_TOKENS: usize = 32;
/// The most rows whose sums fit the registers. A residual or a partner's sums halve that.
const MAX_WIDTH: usize = 192;
const MAX_DEPTH: usize = 12;
const SHARED_BYTES: usize = 227 << 10;
/// Room for the barriers.
const BARRIER_BYTES: usize = 256;

/// How `batched.cu` is compiled for a shape.
#[derive(Clone, Copy, PartialEq)]
struct Plan {
    tiles: usize,
    splits: usize,
    width: usize,
    /// The rows of each matrix that the device takes at once.
    wave_rows: usize,
}

impl Plan {
    fn new(shape: &ProjectionShape, gpu: &Gpu) -> Self {
        let matrices = shape.matrices();
        let splits = if shape.k >= (matrices * shape.n).max(2 * UNIT) { 2 } else { 1 };
        let at_once = (gpu.info().multiprocessors / splits).max(1);
        let max_width = if shape.residual || splits == 2 { MAX_WIDTH / 2 } else { MAX_WIDTH };
        let blocks = shape.n.div_ceil(max_width / matrices).next_multiple_of(at_once).max(1);
        let rows = shape.n.div_ceil(blocks).next_multiple_of(8);
        Self { tiles: shape.tokens.div_ceil(TILE_TOKENS), splits, width: matrices * rows, wave_rows: at_once * rows }
    }

    /// The size of `Shared` with so many stages.
    fn shared_bytes(&self, depth: usize) -> usize {
        let tokens = self.tiles * TILE_TOKENS;
        let partners_sums = (self.splits - 1) * tokens / 2 * self.width * size_of::<f32>();
        depth * (tokens + self.width) * UNIT * size_of::<u16>() + BARRIER_BYTES + partners_sums
    }

    fn depth(&self) -> usize {
        (1..=MAX_DEPTH).take_while(|depth| self.shared_bytes(*depth) <= SHARED_BYTES).count()
    }
}

impl ProjectionShape {
    /// Whether this kernel is the one for it, if any direct kernel is.
    pub(super) fn suits_batches(&self, gpu: &Gpu) -> bool {
        let as_stored = self.suits_tensor_cores(gpu) && self.format == self.precision.into();
        gpu.runs_hopper_kernels() && as_stored
    }

    /// The library is faster for a large batch that needs a second wave of blocks, such as the logits.
    pub(super) fn fits_a_batch(&self, gpu: &Gpu) -> bool {
        let is_one_wave = self.n <= Plan::new(self, gpu).wave_rows;
        !self.norm && self.tokens <= if is_one_wave && !self.gated { MAX_TOKENS } else { MAX_KEPT_TOKENS }
    }

    /// A shape that is compiled as this one is, with whole tiles and, if that changes nothing, one wave of blocks.
    pub(super) fn batch_to_probe(&self, gpu: &Gpu) -> Self {
        let tokens =
            self.tokens.next_multiple_of(if self.tokens > MAX_KEPT_TOKENS { TILE_TOKENS } else { MAX_KEPT_TOKENS });
        let plan = Plan::new(self, gpu);
        // It keeps the tail, which decides the alignment.
        let shorter = self.resized(tokens, self.n.min(plan.wave_rows.saturating_sub(8) + self.n % 8));
        if self.n > plan.wave_rows && Plan::new(&shorter, gpu) == plan { shorter } else { self.resized(tokens, self.n) }
    }

    pub(super) fn launch_batch(&self, gpu: &Gpu, operands: &Operands) -> Result<()> {
        let Self { tokens, n, k, .. } = *self;
        let plan = Plan::new(self, gpu);
        let (rows, depth) = (plan.width / self.matrices(), plan.depth());
        let [weights, up] = operands.weights.map(|matrix| gpu.tensor_map(matrix.address(), [n, k], k, rows as u32));
        let input = gpu.tensor_map(operands.x.address, [tokens, k], k, tokens as u32)?;
        let is_aligned = lanes(4, n | operands.pitch, &[operands.y, operands.residual, operands.products]) == 4;
        let launch = Launch::new(&SOURCE, "project_batch")
            .element("ELEMENT", operands.x.element)
            .element("OUTPUT", operands.y.element)
            .constant("WIDTH", plan.width)
            .constant("TILES", plan.tiles)
            .constant("SPLITS", plan.splits)
            .constant("DEPTH", depth)
            .constant("GATED", self.gated.into())
            .constant("RESIDUAL", self.residual.into())
            .constant("ALIGNED", is_aligned.into());
        let launch =
            launch.grid(n.div_ceil(rows) * plan.splits, 128 * plan.tiles + 32).shared_bytes(plan.shared_bytes(depth));
        gpu.launch(&launch.overlapping(), &[&weights?, &up?, &input, operands])
    }
}
