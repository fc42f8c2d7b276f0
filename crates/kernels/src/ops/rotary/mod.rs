//! Rotary positions for image encoders, whose angles are a table with a row for each token.

pub(crate) mod reference;

use candle_core::Tensor;

use crate::backend::Engine;
use crate::gpu::{Launch, Source, cuda_source};
use crate::memory::Buffer;
use crate::{Backend, Error, Precision, Result};

const SOURCE: Source = cuda_source!("rotary.cu");

impl Backend {
    /// Turns each head of the queries and keys in `qkv`, pairing its first half with its second.
    ///
    /// `turns` is f32 `[tokens, head]`: the cosine of each pair's angle, and then the sines.
    pub fn rotate_heads(&self, qkv: &Tensor, turns: &Tensor, precision: Precision) -> Result<Tensor> {
        let ((rows, width), (tokens, head)) = (qkv.dims2()?, turns.dims2()?);
        if head == 0 || head % 2 == 1 || !width.is_multiple_of(3 * head) || !rows.is_multiple_of(tokens) {
            return Err(Error::input(format!("cannot turn {:?} by a table of {:?}", qkv.dims(), turns.dims())));
        }
        let output = self.output((rows, width), precision)?;
        let (x, y) = (self.optional(Some(qkv), rows * width)?, Buffer::of(&output)?);
        let turns = self.f32_buffer(turns, tokens * head)?;
        match &self.engine {
            Engine::Cpu(simd) => {
                simd.map_rows(
                    rows,
                    width,
                    #[inline(always)]
                    |rows| {
                        let (mut values, mut turn) = (vec![0.0; width], vec![0.0; head]);
                        for row in rows {
                            x.read(row * width, &mut values);
                            turns.read(row % tokens * head, &mut turn);
                            let (cosines, sines) = turn.split_at(head / 2);
                            for values in values[..width / 3 * 2].chunks_mut(head) {
                                let (first, second) = values.split_at_mut(head / 2);
                                for (((a, b), cos), sin) in first.iter_mut().zip(second).zip(cosines).zip(sines) {
                                    (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
                                }
                            }
                            y.write(row * width, &values);
                        }
                    },
                );
            }
            Engine::Gpu(gpu) => {
                gpu.launch(
                    &Launch::new(&SOURCE, "rotate_heads").blocks(rows),
                    &[&x, &turns, &y, &width, &tokens, &head],
                )?;
            }
        }
        Ok(output)
    }
}
