//! Which of a GPU's attention kernels takes a call, and how it is launched.

use candle_core::Tensor;

use super::{AttentionShape, TILE, chunk_and_pitch};
use crate::gpu::{Argument, Gpu, Launch, Source, cuda_source};
use crate::memory::Buffer;
use crate::{Backend, Precision, Result};

const PORTABLE: Source = cuda_source!("attention.cu");
const RESIDENT: Source = cuda_source!("hopper.cu");
/// The most tokens of which two heads fit a multiprocessor's shared memory.
const RESIDENT_TOKENS: usize = 320;
/// As in `streamed.cuh`.
const STREAMED_SHARED_BYTES: usize = 227 << 10;
const CHUNK: usize = 64;

/// One of the three kernels. Where it is streamed it has a source of its own, and so many warps that multiply.
struct Kernel {
    name: &'static str,
    streamed: Source,
    warps: usize,
}

static FORWARD: Kernel = Kernel { name: "attention", streamed: cuda_source!("streamed_forward.cu"), warps: 12 };
static QUERIES: Kernel =
    Kernel { name: "attention_query_gradient", streamed: cuda_source!("streamed_queries.cu"), warps: 8 };
static KEYS: Kernel =
    Kernel { name: "attention_key_value_gradient", streamed: cuda_source!("streamed_keys.cu"), warps: 8 };

enum Design {
    Portable,
    /// Hopper's, with a head's matrices in shared memory.
    Resident,
    /// Hopper's for longer sequences.
    Streamed,
}

/// What both passes of one attention call work on.
pub(super) struct Call<'a> {
    pub(super) backend: &'a Backend,
    pub(super) gpu: &'a Gpu,
    pub(super) shape: AttentionShape,
    pub(super) qkv: Buffer<'a>,
    pub(super) output: Buffer<'a>,
    pub(super) log_sums: Buffer<'a>,
    pub(super) padding: Buffer<'a>,
}

impl Call<'_> {
    pub(super) fn forward(&self) -> Result<()> {
        self.launch(&FORWARD, &[self.qkv], &[self.qkv, self.output, self.log_sums])
    }

    /// Fills `result`, and returns the column sums of each of its tiles.
    pub(super) fn backward(&self, gradient: Buffer, result: Buffer) -> Result<Tensor> {
        let Self { backend, shape, qkv, output, log_sums, .. } = *self;
        let tiles = shape.batch * shape.tokens.div_ceil(TILE);
        let row_terms = backend.output((shape.heads * tiles * TILE, 2), Precision::F32)?;
        let sums = backend.output((tiles, 3 * shape.width()), Precision::F32)?;
        let (row_terms, partials) = (Buffer::of(&row_terms)?, Buffer::of(&sums)?);
        self.launch(&QUERIES, &[qkv], &[qkv, output, log_sums, gradient, row_terms, result, partials])?;
        self.launch(&KEYS, &[qkv, gradient], &[qkv, gradient, row_terms, result, partials])?;
        Ok(sums)
    }

    fn design(&self) -> Design {
        let shape = self.shape;
        let is_plain = !shape.causal && !shape.padded && shape.precision != Precision::F32;
        // The resident kernels index a sequence with 32 bits.
        let fits = [32, 64, 72].contains(&shape.head_dim) && RESIDENT_TOKENS * shape.width() < 1 << 28;
        if !self.gpu.runs_hopper_kernels() || !is_plain || !fits {
            Design::Portable
        } else if shape.tokens <= RESIDENT_TOKENS {
            Design::Resident
        } else {
            Design::Streamed
        }
    }

    /// `streams` are those of the `buffers` that pass through shared memory.
    fn launch(&self, kernel: &'static Kernel, streams: &[Buffer], buffers: &[Buffer]) -> Result<()> {
        let AttentionShape { batch, tokens, heads, head_dim, .. } = self.shape;
        if batch == 0 {
            return Ok(());
        }
        let map_of = |buffer: &Buffer| {
            let dims = [batch, tokens, buffer.len / (batch * tokens * head_dim), head_dim];
            self.gpu.tiled_tensor_map(buffer.address, dims, [1, CHUNK, 1, 64])
        };
        let (launch, maps, last): (_, _, &dyn Argument) = match self.design() {
            Design::Portable => (self.portable(kernel), Vec::new(), &self.padding),
            Design::Resident => (self.resident(kernel), Vec::new(), &self.padding),
            Design::Streamed => (self.streamed(kernel), streams.iter().map(map_of).collect::<Result<_>>()?, &batch),
        };
        let scale = self.shape.scale();
        let mut arguments: Vec<&dyn Argument> = maps.iter().map(|map| map as _).collect();
        arguments.extend(buffers.iter().map(|buffer| buffer as &dyn Argument));
        arguments.extend([&tokens as &dyn Argument, &heads, &scale, last]);
        self.gpu.launch(&launch.element("ELEMENT", self.qkv.element).constant("HEAD", head_dim), &arguments)
    }

    /// Cuts a head's tiles into the fewest blocks of at most eight warps, as evenly as possible.
    fn portable(&self, kernel: &Kernel) -> Launch {
        let shape = self.shape;
        let tiles = shape.tokens.div_ceil(TILE).max(1);
        let parts = tiles.div_ceil(8);
        let warps = tiles.div_ceil(parts).max(2);
        let (chunk, pitch) = chunk_and_pitch(shape.head_dim, shape.precision);
        let stage_bytes = chunk * (2 * pitch + 8);
        Launch::new(&PORTABLE, kernel.name)
            .constant("WARPS", warps)
            .constant("CAUSAL", shape.causal.into())
            .constant("PADDING", shape.padded.into())
            .grid(shape.batch * shape.heads * parts, 32 * warps)
            .shared_bytes(2 * stage_bytes)
    }

    /// A block for each head.
    fn resident(&self, kernel: &Kernel) -> Launch {
        let shape = self.shape;
        let padded = shape.tokens.next_multiple_of(TILE);
        Launch::new(&RESIDENT, kernel.name)
            .constant("PADDED", padded)
            .grid(shape.batch * shape.heads, 128)
            .shared_bytes(padded * (4 * shape.head_dim + 8))
    }

    fn streamed(&self, kernel: &'static Kernel) -> Launch {
        let shape = self.shape;
        let tasks = shape.batch * shape.heads * shape.tokens.div_ceil(kernel.warps * TILE);
        Launch::new(&kernel.streamed, kernel.name)
            .constant("WARPS", kernel.warps)
            .constant("LAST_TILES", (shape.tokens - 1) % CHUNK / TILE + 1)
            .grid(self.backend.persistent_blocks(self.gpu, tasks), 32 * (kernel.warps + 4))
            .shared_bytes(STREAMED_SHARED_BYTES)
    }
}
