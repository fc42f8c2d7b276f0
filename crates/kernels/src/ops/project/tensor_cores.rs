//! How the tensor-core kernel for the fewest tokens shares a projection out.

use super::{Operands, ProjectionShape, TOKEN_TILE, UNIT};
use crate::Result;
use crate::gpu::{Gpu, Launch, Source, cuda_source};
use crate::memory::Buffer;
use crate::ops::matrix::Format;
use crate::ops::matrix::blocks::STRIP;

const FEW: Source = cuda_source!("tensor_cores.cu");
/// The most of the input that a block keeps in shared memory.
const MAX_STAGED_BYTES: usize = 24 << 10;
/// The shared memory that every GPU since Ampere gives a block.
pub(super) const PORTABLE_BYTES: usize = 99 << 10;
/// Over half of a Hopper multiprocessor's shared memory. Blocks that start early go wherever there is room, and with
/// less some multiprocessors get two and others none.
const ALONE_BYTES: usize = 116 << 10;
/// `MAX_TILES` in `tensor_cores.cu`.
const MAX_TILES: usize = 16;

impl ProjectionShape {
    /// What the choice of code goes by, so that one probe stands for all counts up to it.
    fn token_room(&self) -> usize {
        self.tokens.next_power_of_two()
    }

    fn input_bytes(&self) -> usize {
        self.token_room() * self.k * self.precision.dtype().size_in_bytes()
    }

    pub(super) fn stages_input(&self) -> bool {
        self.tokens <= TOKEN_TILE && self.input_bytes() <= MAX_STAGED_BYTES
    }

    /// The units in a step, and the size of its `Stage`. Floats without one are unpacked straight from memory.
    fn step(&self) -> (usize, Option<usize>) {
        let units = |wanted: usize| if self.k.is_multiple_of(wanted * UNIT) { wanted } else { 1 };
        if let Some(record) = self.format.record() {
            return (STRIP / UNIT, Some(16 * record.bytes() + 16));
        }
        match self.format {
            Format::Nf4 | Format::Fp4 => (units(4), Some(16 * units(4) * (UNIT / 2 + 4))),
            Format::Int8 => (units(2), Some(16 * units(2) * UNIT + 16)),
            _ if self.has_native_weights() => (1, Some(16 * 2 * UNIT + 16)),
            _ => (units(2), None),
        }
    }

    /// With the `choices` of some visits, `self` is the shape of one, and the weights of `operands` are the first expert's.
    pub(super) fn launch_slabs(&self, gpu: &Gpu, operands: &Operands, choices: Buffer) -> Result<()> {
        let (Self { tokens, n, k, format, .. }, (units, stage_bytes)) = (*self, self.step());
        let (visits, fan_out) = (choices.len.max(1), operands.fan_out(k));
        // Without stages, only more warps can hide the time that a load takes.
        let (most_warps, at_once) = if stage_bytes.is_some() { (8, 1) } else { (16, 2) };
        let (warps, wave) =
            ((k / UNIT / units).min(most_warps), (at_once * gpu.info().multiprocessors / visits).max(1));
        // Whole waves, with no more tiles in a block than there is room for the sums of.
        let halves = if self.gated { 1 } else { 2 };
        let blocks = n.div_ceil(8 * halves * (MAX_TILES / tokens).max(1)).next_multiple_of(wave).min(n);
        let tiles = n.div_ceil(blocks).div_ceil(8 * halves);
        let lines = n.div_ceil(blocks).div_ceil(tiles * halves);

        let table = if matches!(format, Format::Nf4 | Format::Fp4) { 32 << 10 } else { 128 };
        let input = if self.stages_input() { self.input_bytes() } else { 0 };
        let rest = table + 1536 + input + 64 * self.token_room().max(MAX_TILES) * (1 + warps);
        let depth = stage_bytes.map_or(0, |bytes| ((PORTABLE_BYTES - rest) / (warps * bytes)).min(8));
        let bytes = rest + stage_bytes.map_or(16 * 2 * UNIT * units + 16, |bytes| depth * warps * bytes);
        let alone = gpu.runs_hopper_kernels() && visits * blocks <= gpu.info().multiprocessors;

        let launch = Launch::new(&FEW, "project").constant("ELEMENT", Format::from(self.precision) as usize);
        let launch = launch.constant("FORMAT", format.layout()).constant("UNITS", units).constant("DEPTH", depth);
        let launch = launch.constant("TOKEN_TILES", self.token_room().div_ceil(TOKEN_TILE)).constant("WARPS", warps);
        let launch =
            launch.constant("STAGED", self.stages_input().into()).constant("ROUTED", choices.is_present().into());
        let launch = launch.grid(visits * blocks, 32 * warps).shared_bytes(if alone { ALONE_BYTES } else { bytes });
        gpu.launch(&launch.overlapping(), &[operands, &lines, &choices, &fan_out])
    }
}
