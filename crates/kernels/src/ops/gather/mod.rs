//! Picks rows of a matrix: masking, inserting tokens and adding positions in one pass.
//!
//! With the inverse indices it is also its own backward pass. No index is out of range, so none can fault a device.

pub(crate) mod reference;

use candle_core::{DType, Tensor};

use crate::backend::Engine;
use crate::cpu::math::add_to;
use crate::gpu::{Launch, Source, cuda_source, lanes};
use crate::memory::Buffer;
use crate::{Backend, Error, Precision, Result};

const SOURCE: Source = cuda_source!("gather.cu");

/// `result[i] = table[rows[i]] + positions[position_rows[i]]`, where `table` is `source`, then `tokens`, then zeros.
#[derive(Clone, Copy)]
pub struct Gather<'a> {
    /// A matrix of any floating-point type.
    pub source: &'a Tensor,
    /// The u32 index of each row of the result.
    pub rows: &'a Tensor,
    /// Rows that count as following those of `source`.
    pub tokens: Option<&'a Tensor>,
    /// A table, and the u32 index into it for each row of the result. An index past its end adds nothing.
    pub positions: Option<(&'a Tensor, &'a Tensor)>,
    /// The type of the result.
    pub output: Precision,
}

impl Backend {
    /// Returns the matrix that `gather` describes.
    pub fn gather(&self, gather: Gather) -> Result<Tensor> {
        let (count, width) = (gather.rows.elem_count(), gather.source.dims2()?.1);
        let output = self.output((count, width), gather.output)?;
        let table = |table| {
            self.optional(table, table.map_or(0, |table: &Tensor| table.elem_count().next_multiple_of(width.max(1))))
        };
        let (source, tokens) = (table(Some(gather.source))?, table(gather.tokens)?);
        let positions = table(gather.positions.map(|(table, _)| table))?;
        let rows = self.indices(gather.rows, count)?;
        let position_rows = gather.positions.map_or(Ok(Buffer::ABSENT), |(_, rows)| self.indices(rows, count))?;
        let result = Buffer::of(&output)?;
        match &self.engine {
            Engine::Cpu(simd) => {
                simd.map_rows(
                    count,
                    width,
                    #[inline(always)]
                    |range| {
                        let (mut values, mut added) = (vec![0.0; width], vec![0.0; width]);
                        for row in range {
                            match rows.index(row) * width {
                                start if start < source.len => source.read(start, &mut values),
                                start if start - source.len < tokens.len => {
                                    tokens.read(start - source.len, &mut values)
                                }
                                _ => values.fill(0.0),
                            }
                            if positions.len > 0 && position_rows.index(row) * width < positions.len {
                                positions.read(position_rows.index(row) * width, &mut added);
                                add_to(&mut values, &added);
                            }
                            result.write(row * width, &values);
                        }
                    },
                );
            }
            Engine::Gpu(gpu) => {
                let lanes = lanes(4, width, &[source, tokens, positions]);
                let launch = Launch::new(&SOURCE, "gather").constant("LANES", lanes).threads_for(count * width / lanes);
                gpu.launch(&launch, &[&source, &tokens, &rows, &positions, &position_rows, &result, &width])?;
            }
        }
        Ok(output)
    }

    pub(crate) fn indices<'a>(&self, indices: &'a Tensor, len: usize) -> Result<Buffer<'a>> {
        match indices.dtype() {
            DType::U32 => self.buffer(indices, len),
            other => Err(Error::input(format!("expected u32 indices, not {}", other.as_str()))),
        }
    }
}
