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
const STREAMED: Source = cuda_source!("streamed.cu");
const ROW_TERMS: Source = cuda_source!("row_terms.cu");
const ONE_PASS: Source = cuda_source!("one_pass.cu");
/// With no more tokens, half of the one-pass kernel would be idle.
const TWO_PASS_TOKENS: usize = 128;

// As in those sources.
const CHUNK: usize = 64;
const HOPPER_SHARED_BYTES: usize = 227 << 10;
const STREAMED_WARPS: usize = 12;
const ROW_TERM_WARPS: usize = 6;
const KEYS_IN_A_BLOCK: usize = 256;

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
        if self.suits_hopper() && self.shape.tokens > RESIDENT_TOKENS {
            self.streamed()
        } else {
            self.launch("attention", &[self.qkv, self.output, self.log_sums])
        }
    }

    /// Fills `result`, and returns the column sums of each of its tiles.
    pub(super) fn backward(&self, gradient: Buffer, result: Buffer) -> Result<Tensor> {
        let Self { backend, shape, qkv, output, log_sums, .. } = *self;
        let tiles = shape.batch * shape.tokens.div_ceil(TILE);
        let row_terms = backend.output((shape.heads * tiles * TILE, 2), Precision::F32)?;
        let sums = backend.output((tiles, 3 * shape.width()), Precision::F32)?;
        let (row_terms, partials) = (Buffer::of(&row_terms)?, Buffer::of(&sums)?);
        if self.suits_hopper() && shape.tokens > TWO_PASS_TOKENS {
            self.one_pass([gradient, row_terms, result, partials])?;
        } else {
            self.launch("attention_query_gradient", &[qkv, output, log_sums, gradient, row_terms, result, partials])?;
            self.launch("attention_key_value_gradient", &[qkv, gradient, row_terms, result, partials])?;
        }
        Ok(sums)
    }

    fn suits_hopper(&self) -> bool {
        let shape = self.shape;
        let is_plain = !shape.causal && !shape.padded && shape.precision != Precision::F32;
        // Hopper's kernels index a sequence with 32 bits.
        let fits = [32, 64, 72].contains(&shape.head_dim) && 3 * shape.tokens * shape.width() < 1 << 31;
        self.gpu.runs_hopper_kernels() && is_plain && fits && shape.batch > 0
    }

    fn kernel(&self, source: &'static Source, name: &'static str) -> Launch {
        Launch::new(source, name).element("ELEMENT", self.qkv.element).constant("HEAD", self.shape.head_dim)
    }

    /// One of the three kernels that `attention.cu` and `hopper.cu` both have.
    fn launch(&self, name: &'static str, buffers: &[Buffer]) -> Result<()> {
        let launch = if self.suits_hopper() { self.resident(name) } else { self.portable(name) };
        let scale = self.shape.scale();
        let mut arguments: Vec<&dyn Argument> = buffers.iter().map(|buffer| buffer as _).collect();
        arguments.extend([&self.shape.tokens as &dyn Argument, &self.shape.heads, &scale, &self.padding]);
        self.gpu.launch(&launch, &arguments)
    }

    /// Cuts a head's tiles into the fewest blocks of at most eight warps, as evenly as possible.
    fn portable(&self, name: &'static str) -> Launch {
        let shape = self.shape;
        let tiles = shape.tokens.div_ceil(TILE).max(1);
        let parts = tiles.div_ceil(8);
        let warps = tiles.div_ceil(parts).max(2);
        let (chunk, pitch) = chunk_and_pitch(shape.head_dim, shape.precision);
        let stage_bytes = chunk * (2 * pitch + 8);
        self.kernel(&PORTABLE, name)
            .constant("WARPS", warps)
            .constant("CAUSAL", shape.causal.into())
            .constant("PADDING", shape.padded.into())
            .grid(shape.batch * shape.heads * parts, 32 * warps)
            .shared_bytes(2 * stage_bytes)
    }

    /// A block for each head.
    fn resident(&self, name: &'static str) -> Launch {
        let shape = self.shape;
        let padded = shape.tokens.next_multiple_of(TILE);
        self.kernel(&RESIDENT, name)
            .constant("PADDED", padded)
            .grid(shape.batch * shape.heads, 128)
            .shared_bytes(padded * (4 * shape.head_dim + 8))
    }

    /// A kernel whose `blocks` take tasks in turn, from boxes that are `span` columns wide.
    fn persistent(&self, source: &'static Source, name: &'static str, span: usize, blocks: usize) -> Launch {
        self.kernel(source, name)
            .constant("SPAN", span)
            .constant("LAST_TILES", (self.shape.tokens - 1) % CHUNK / TILE + 1)
            .grid(blocks, 512)
            .shared_bytes(HOPPER_SHARED_BYTES)
    }

    /// The heads in `buffer`, in boxes of so many tokens and columns.
    fn boxes(&self, buffer: Buffer, [rows, span]: [usize; 2]) -> Result<impl Argument> {
        let AttentionShape { batch, tokens, head_dim, .. } = self.shape;
        let dims = [batch, tokens, buffer.len / (batch * tokens * head_dim), head_dim];
        self.gpu.tiled_tensor_map(buffer.address, dims, [1, rows, 1, span])
    }

    fn streamed(&self) -> Result<()> {
        let Self { qkv, output, log_sums, shape, .. } = *self;
        let AttentionShape { batch, tokens, heads, .. } = shape;
        // The copy engine is fastest with the widest boxes.
        let span = 64;
        let blocks = self.backend.persistent_blocks(self.gpu, batch * heads * tokens.div_ceil(STREAMED_WARPS * TILE));
        self.gpu.launch(
            &self.persistent(&STREAMED, "attention", span, blocks),
            &[&self.boxes(qkv, [CHUNK, span])?, &qkv, &output, &log_sums, &tokens, &heads, &shape.scale(), &batch],
        )
    }

    fn one_pass(&self, [gradient, row_terms, result, partials]: [Buffer; 4]) -> Result<()> {
        let Self { backend, gpu, qkv, output, log_sums, shape, .. } = *self;
        let AttentionShape { batch, tokens, heads, head_dim, precision, .. } = shape;
        let (all_heads, padded, scale) = (batch * heads, tokens.next_multiple_of(TILE), shape.scale());
        let has_last_keys = padded % KEYS_IN_A_BLOCK == TILE;
        let team = tokens.div_ceil(KEYS_IN_A_BLOCK) - usize::from(has_last_keys);

        let last_grads = has_last_keys.then(|| backend.output((all_heads, padded, TILE), precision)).transpose()?;
        let last_grads = last_grads.as_ref().map_or(Ok(Buffer::ABSENT), Buffer::of)?;
        let launch = self.kernel(&ROW_TERMS, "attention_row_terms").constant("LAST_KEYS", has_last_keys.into());
        gpu.launch(
            &launch.grid(all_heads, 32 * ROW_TERM_WARPS),
            &[
                &qkv,
                &output,
                &log_sums,
                &gradient,
                &row_terms,
                &last_grads,
                &result,
                &partials,
                &tokens,
                &heads,
                &scale,
            ],
        )?;

        let relayed_tiles = if team > 1 { all_heads * padded / TILE } else { 0 };
        let carried = backend.output((relayed_tiles, TILE, head_dim), Precision::F32)?;
        let added = backend.zeros(relayed_tiles, Precision::F32)?;
        let teams = (backend.persistent_blocks(gpu, all_heads * team) / team).max(1);
        // Padded to 128 columns, a head of 72 would not fit the shared memory.
        let span = if head_dim == 72 { 16 } else { head_dim };
        let staging_pitch = chunk_and_pitch(head_dim, precision).1 / size_of::<u16>();
        gpu.launch(
            &self.persistent(&ONE_PASS, "attention_gradient", span, teams * team),
            &[
                &self.boxes(qkv, [CHUNK, span])?,
                &self.boxes(gradient, [CHUNK, span])?,
                &self.boxes(qkv, [TILE, span])?,
                &self.boxes(result, [TILE, staging_pitch])?,
                &row_terms,
                &last_grads,
                &Buffer::of(&carried)?,
                &Buffer::of(&added)?,
                &partials,
                &tokens,
                &heads,
                &scale,
                &batch,
                &team,
            ],
        )
    }
}
