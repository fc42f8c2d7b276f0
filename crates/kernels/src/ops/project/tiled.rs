//! How the kernel for tiles of tokens shares a projection out.

use candle_core::Tensor;

use super::tensor_cores::PORTABLE_BYTES;
use super::{Operands, ProjectionShape, TOKEN_TILE};
use crate::gpu::twin::twin;
use crate::gpu::{Argument, Gpu, Launch, Source, cuda_source};
use crate::memory::Buffer;
use crate::ops::experts::Routes;
use crate::ops::matrix::Format;
use crate::ops::matrix::blocks::STRIP;
use crate::{Backend, Precision, Result};

const SOURCE: Source = cuda_source!("tiled.cu");
/// `THREADS` and `ROWS` there.
const THREADS: usize = 256;
const ROWS: usize = 128;
/// The shared memory that leaves a Hopper multiprocessor room for a second block.
const PAIRED_BYTES: usize = 113 << 10;
/// Each tile of tokens unpacks the weights anew. Past this many tokens, it is cheaper to do that once, to memory.
pub(super) const MAX_TOKENS: usize = 256;

/// What a block needs to find its work. Its twin is in `tiled.cu`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Tiling<'a> {
    /// Those of [`Routes`], if the weights are experts'.
    tiles: Buffer<'a>,
    order: Buffer<'a>,
    /// `[splits, 1 or 2, tokens, n]`, if the columns are split.
    partials: Buffer<'a>,
    splits: usize,
    /// How many outputs in a row have the same input.
    fan_out: usize,
}

twin!(layout_is_cudas: struct Tiling as Tiling in "tiled.cu" { tiles, order, partials, splits, fan_out });

impl Argument for Tiling<'_> {}

/// The most tokens in a tile. Two steps of their inputs fit the shared memory of any GPU.
pub(crate) fn tallest_tile(precision: Precision) -> usize {
    if precision == Precision::F32 { 32 } else { 64 }
}

/// From this many rows on, the columns are not split.
pub(super) fn rows_past_a_wave(gpu: &Gpu) -> usize {
    ROWS * (gpu.info().multiprocessors + 1)
}

/// `LINE_BYTES` in `line.cuh`.
fn line_bytes(format: Format) -> usize {
    match format {
        _ if let Some(record) = format.record() => record.bytes(),
        Format::Nf4 | Format::Fp4 => STRIP / 2,
        Format::Int8 => STRIP,
        _ => 2 * STRIP,
    }
}

impl ProjectionShape {
    /// Whether this kernel is the one for it. The other tensor-core kernel is faster for the fewest tokens.
    pub(super) fn suits_tiles(&self, gpu: &Gpu) -> bool {
        let is_past_few = match self.format {
            Format::F32 | Format::Bf16 | Format::F16 => false,
            Format::Int8 | Format::Nf4 | Format::Fp4 => self.tokens > TOKEN_TILE,
            _ => self.tokens > 4 || !self.k.is_multiple_of(STRIP),
        };
        self.suits_tensor_cores(gpu) && is_past_few
    }
}

impl Backend {
    /// Room for `len` floats until the next op. A recording keeps all that it allocates, so there the ops share it.
    fn scratch(&self, gpu: &Gpu, len: usize) -> Result<Tensor> {
        let scratch = match gpu.swap_recorded_scratch(None) {
            Some(earlier) if earlier.elem_count() >= len => earlier,
            _ => self.output(len, Precision::F32)?,
        };
        gpu.swap_recorded_scratch(Some(scratch.clone()));
        Ok(scratch)
    }

    /// With `routes`, the weights of `operands` are the first expert's, and the others' follow them.
    pub(crate) fn launch_tiles(
        &self,
        gpu: &Gpu,
        shape: ProjectionShape,
        operands: &Operands,
        routes: Option<&Routes>,
    ) -> Result<()> {
        let ProjectionShape { tokens, n, k, precision, .. } = shape;
        // A visit that has its expert to itself is a product of one token.
        if let Some(routes) = routes.filter(|routes| routes.height == 1 && !shape.resized(1, n).suits_tiles(gpu)) {
            return shape.resized(1, n).launch_slabs(gpu, operands, Buffer::of(&routes.choices)?);
        }
        let matrices = shape.matrices();
        let slabs = n.div_ceil(ROWS / matrices);
        let mut tiling =
            Tiling { tiles: Buffer::ABSENT, order: Buffer::ABSENT, partials: Buffer::ABSENT, splits: 1, fan_out: 1 };
        let (height, tiles);
        if let Some(routes) = routes {
            (height, tiles) = (routes.height.max(TOKEN_TILE), routes.tiles.dim(0)?);
            tiling.tiles = Buffer::of(&routes.tiles)?;
            tiling.order = Buffer::of(&routes.order)?;
            tiling.fan_out = operands.fan_out(k);
        } else {
            height = tokens.next_power_of_two().clamp(TOKEN_TILE, tallest_tile(precision));
            tiles = tokens.div_ceil(height);
            // Two blocks fit a multiprocessor. No more splits are made than shorten the longest.
            let (steps, room) = (k.div_ceil(STRIP), 2 * gpu.info().multiprocessors / (slabs * tiles));
            tiling.splits = steps.div_ceil(steps.div_ceil(room.max(1)));
        }
        let is_split = tiling.splits > 1;
        let partials = is_split.then(|| self.scratch(gpu, tiling.splits * matrices * tokens * n)).transpose()?;
        tiling.partials = partials.as_ref().map_or(Ok(Buffer::ABSENT), Buffer::of)?;

        let token_bytes = if precision == Precision::F32 { 4 * (STRIP + 4) } else { 2 * (STRIP + 32) };
        let (input_bytes, stage_bytes) = (height * (2 * token_bytes + 8) + 64, ROWS * line_bytes(shape.format));
        let room = if gpu.runs_hopper_kernels() { PAIRED_BYTES } else { PORTABLE_BYTES };
        let depth = ((room - input_bytes) / stage_bytes).min(2);
        let launch = |name| {
            let launch = Launch::new(&SOURCE, name).element("ELEMENT", precision.into()).constant("DEPTH", depth);
            launch.constant("FORMAT", shape.format.layout()).constant("TOKEN_TILES", height / TOKEN_TILE).overlapping()
        };
        let multiply = launch("project_tiles").grid(slabs * tiling.splits * tiles, THREADS);
        gpu.launch(&multiply.shared_bytes(input_bytes + depth * stage_bytes), &[operands, &tiling])?;
        if is_split { gpu.launch(&launch("add_splits").threads_for(tokens * n), &[operands, &tiling]) } else { Ok(()) }
    }
}
