//! What lies between the projection and attention, in one pass: head norms, rotary positions and the cache.

use candle_core::Tensor;

use super::{ForwardBatch, Heads};
use crate::backend::Engine;
use crate::gpu::{Launch, Source, cuda_source, lanes};
use crate::memory::Buffer;
use crate::ops::decoder::normalise;
use crate::{Backend, Result};

const SOURCE: Source = cuda_source!("rotate.cu");
const MASK: Source = cuda_source!("mask_future.cu");
/// Past this a rotation waits for the product before it, and splits the L1 cache as the attention after it does.
const MAX_OVERLAPPING_TOKENS: usize = 32;

/// How queries and keys are prepared. All of it is computed in f32.
#[derive(Clone, Copy)]
pub struct Rotation<'a> {
    /// The f32 gains of an RMS norm over each query head and each key head.
    pub gains: Option<[&'a Tensor; 2]>,
    /// Added to that norm's mean square.
    pub eps: f32,
    /// The f32 radians per position of each pair.
    pub frequencies: &'a Tensor,
    /// A factor on the cosines and sines.
    pub magnitude: f32,
    /// Whether pairs are neighbours. Otherwise they are half a head apart.
    pub interleaved: bool,
}

impl Backend {
    /// From rows of all query, key and value heads: writes the caches of `layer`, and returns the queries in their type.
    pub fn rotate(&self, qkv: &Tensor, rotation: Rotation, batch: &ForwardBatch, layer: usize) -> Result<Tensor> {
        let (Heads { queries, keys, dim }, tokens) = (batch.heads, batch.places.len());
        let (Rotation { eps, magnitude, .. }, heads) = (rotation, queries + 2 * keys);
        let output = self.output((tokens, queries * dim), batch.precision(layer)?)?;
        let (qkv, result) = (self.optional(Some(qkv), tokens * heads * dim)?, Buffer::of(&output)?);
        let [query_gain, key_gain] =
            [0, 1].map(|which| self.optional_f32(rotation.gains.map(|gains| gains[which]), dim));
        let (gains, frequencies) = ([query_gain?, key_gain?], self.f32_buffer(rotation.frequencies, dim / 2)?);
        match &self.engine {
            Engine::Cpu(_) => {
                let (stride, apart) = if rotation.interleaved { (2, 1) } else { (1, dim / 2) };
                let caches = batch.buffers(layer)?;
                let gains = rotation.gains.map(|_| gains.map(|gain| gain.to_vec_or(1.0, dim)));
                self.team.run(tokens, &|token| {
                    let ([span, position], mut values) = (batch.places[token], vec![0.0; dim]);
                    let (cache, slots) = caches[batch.spans[span].cache];
                    let slot = batch.slot(&batch.spans[span], position);
                    let turns: Vec<_> =
                        (0..dim / 2).map(|pair| (position as f32 * frequencies.get(pair)).sin_cos()).collect();
                    for head in 0..heads {
                        qkv.read((token * heads + head) * dim, &mut values);
                        if head < queries + keys {
                            if let Some(gains) = &gains {
                                normalise(&mut values, &gains[usize::from(head >= queries)], eps);
                            }
                            for (pair, (sin, cos)) in turns.iter().enumerate() {
                                let (x, y) = (values[pair * stride], values[pair * stride + apart]);
                                values[pair * stride] = (x * cos - y * sin) * magnitude;
                                values[pair * stride + apart] = (y * cos + x * sin) * magnitude;
                            }
                        }
                        match head.checked_sub(queries) {
                            None => result.write((token * queries + head) * dim, &values),
                            Some(head) => cache.write((head * slots + slot) * dim, &values),
                        }
                    }
                });
            }
            Engine::Gpu(gpu) => {
                let lanes = lanes(8, dim / 2, &[qkv]);
                let team = (dim / 2 / lanes).next_power_of_two().min(32);
                // Where blocks must wait for room, small ones let more of them look up their pages at once.
                let most_threads = if tokens > 4 * gpu.info().multiprocessors { 128 } else { 512 };
                let launch = Launch::new(&SOURCE, "rotate")
                    .element("INPUT", qkv.element)
                    .element("OUTPUT", result.element)
                    .constant("LANES", lanes)
                    .constant("TEAM", team)
                    .constant("INTERLEAVED", rotation.interleaved.into())
                    .grid(tokens, (heads * team).next_multiple_of(32).min(most_threads))
                    .shared_bytes(3 * dim * size_of::<f32>());
                let ([query_gain, key_gain], layer) = (&gains, batch.layer(layer)?);
                gpu.launch(
                    &if tokens <= MAX_OVERLAPPING_TOKENS { launch.overlapping() } else { launch.with_cache() },
                    &[&layer, &qkv, query_gain, key_gain, &frequencies, &result, &eps, &magnitude],
                )?;
            }
        }
        Ok(output)
    }

    /// Hides the future in f32 scores `[.., queries, padded keys]` whose last query sees all `keys`.
    pub fn mask_future(&self, scores: &Tensor, keys: usize) -> Result<()> {
        let [outer, inner, queries, pitch] = self.view(scores)?.dims;
        let (rows, scores) = (outer * inner * queries, self.f32_buffer(scores, scores.elem_count())?);
        if queries > keys || keys > pitch {
            return Err(crate::Error::input(format!("cannot mask {keys} of {pitch} keys for {queries} queries")));
        }
        match &self.engine {
            _ if queries <= 1 => Ok(()),
            Engine::Cpu(_) => {
                let hidden = vec![f32::NEG_INFINITY; queries];
                for (row, future) in (0..rows).map(|row| (row, queries - 1 - row % queries)) {
                    scores.write(row * pitch + keys - future, &hidden[..future]);
                }
                Ok(())
            }
            Engine::Gpu(gpu) => {
                gpu.launch(&Launch::new(&MASK, "mask_future").warps_for(rows), &[&scores, &queries, &keys, &pitch])
            }
        }
    }
}
