use candle_core::Tensor;

use super::forward_batch::Tiling;
use super::{ForwardBatch, Heads, Rotation, Sequences, Span};
use crate::ops::decoder::reference::{EPS, rms_norm};
use crate::ops::softmax::reference::softmax;
use crate::suite::{Size, Trial};
use crate::{Backend, Precision, Result};

/// One query's result.
fn attention(query: &[f64], keys: &[f64], values: &[f64]) -> Vec<f64> {
    let dim = query.len();
    let score = |key: &[f64]| query.iter().zip(key).map(|(q, k)| q * k).sum::<f64>() / (dim as f64).sqrt();
    let mut sums = vec![0.0; dim];
    for (weight, row) in softmax(&keys.chunks(dim).map(score).collect::<Vec<_>>()).into_iter().zip(values.chunks(dim)) {
        for (sum, value) in sums.iter_mut().zip(row) {
            *sum += weight * value;
        }
    }
    sums
}

/// A batch of two layers over spans given as `(start, len)`, and each span's `[2, heads, positions, dim]` in the second.
/// Pages are shuffled, every other span shares a cache, and the slots that no span has hold NaN.
fn random_batch(
    trial: &mut Trial,
    heads: Heads,
    tiling: Tiling,
    spans: &[(usize, usize)],
) -> Result<(ForwardBatch, Vec<Vec<f64>>)> {
    let page_tokens = trial.backend.page_tokens();
    let pages_for = |&(start, len): &(usize, usize)| (start + len).div_ceil(page_tokens);
    let slots = page_tokens * spans.iter().map(pages_for).sum::<usize>();
    let mut free: Vec<u32> = (0..slots as u32).step_by(page_tokens).collect();
    trial.rng.shuffle(&mut free);
    let mut stored = vec![vec![f32::NAN; 2 * heads.keys * slots * heads.dim]; 2];
    let mut exact = vec![Vec::new(); spans.len()];
    let mut placed = Vec::new();
    for (index, span @ &(start, len)) in spans.iter().enumerate() {
        let pages = free.split_off(free.len() - pages_for(span));
        for head in 0..2 * heads.keys {
            for position in 0..start + len {
                let slot = pages[position / page_tokens] as usize + position % page_tokens;
                for value in &mut stored[index % 2][(head * slots + slot) * heads.dim..][..heads.dim] {
                    *value = trial.precision.round(3.0 * trial.rng.uniform() as f32 - 1.5);
                    exact[index].push(f64::from(*value));
                }
            }
        }
        placed.push(Span { start, len, cache: index % 2, pages: pages.into() });
    }
    let shape = (2, heads.keys, slots, heads.dim);
    let layers = |values| {
        Ok(vec![trial.backend.output(shape, trial.precision)?, trial.backend.upload(values, shape, trial.precision)?])
    };
    let caches = stored.into_iter().map(layers).collect::<Result<_>>()?;
    let tokens = vec![0; spans.iter().map(|(_, len)| len).sum()];
    Ok((
        trial.backend.tiled_batch(heads, Sequences { tokens, spans: placed, caches, context: 0 }, tiling, None)?,
        exact,
    ))
}

fn compare(
    trial: &mut Trial,
    heads: Heads,
    tiling: Tiling,
    spans: &[(usize, usize)],
    tamper: &dyn Fn(&Tensor) -> Result<()>,
) -> Result<()> {
    let ((batch, caches), dim) = (random_batch(trial, heads, tiling, spans)?, heads.dim);
    let (queries, exact) = trial.normal((batch.places.len(), heads.queries * dim), trial.precision, 0.0, 2.0)?;
    let expected = exact.chunks(dim).enumerate().flat_map(|(index, query)| {
        let ([span, position], head) = (batch.places[index / heads.queries], index % heads.queries / heads.group());
        let rows = |head: usize| &caches[span][head * caches[span].len() / 2 / heads.keys..][..(position + 1) * dim];
        attention(query, rows(head), rows(heads.keys + head))
    });
    let (backend, seed) = (trial.backend.clone(), trial.rng.bits());
    // TF32 also cuts the operands of the scores, which the 16-bit types hold exactly.
    let slack = 4.0 * (backend.fused_roundoff(trial.precision) + backend.fused_operand_error(trial.precision)) + 2e-5;
    let context = backend.causal_attention(&queries, &batch, 1, trial.precision)?;
    tamper(&context)?;
    trial.expect_within("causal attention", &context, &expected.collect::<Vec<_>>(), slack)?;
    trial.expect_spot_check("attention output", &context, 0.5, |flag| {
        backend.spot_check_causal_attention([&queries, &context], (&batch, 1), seed, flag, 0)
    })
}

/// Checks fused causal attention against f64 on prompts and on single tokens, after `tamper` has had each result.
/// Returns the worst error as a share of its tolerance, or an error if that is not at most 1.
pub fn probe_causal_attention(
    backend: &Backend,
    heads: Heads,
    precision: Precision,
    tamper: &dyn Fn(&Tensor) -> Result<()>,
) -> Result<f64> {
    let mut trial = Trial::new(backend, precision, Size::RAGGED, 0);
    compare(&mut trial, heads, Tiling::Prompts, &[(0, 67), (120, 11), (5, 1)], tamper)?;
    compare(&mut trial, heads, Tiling::Prompts, &[(250, 11)], tamper)?;
    if backend.has_long_prompt_kernel(heads) {
        compare(&mut trial, heads, Tiling::LongPrompts, &[(70, 1), (0, 35), (520, 5)], tamper)?;
    }
    if backend.gpu().is_some() {
        // A larger batch takes another build of the kernel.
        compare(&mut trial, heads, Tiling::Decoding, &[(17, 1); 9], tamper)?;
    }
    compare(&mut trial, heads, Tiling::Decoding, &[(0, 1), (200, 1)], tamper).map(|()| trial.worst)
}

pub(crate) fn check_attention(trial: &mut Trial) -> Result<()> {
    let (len, start) = (trial.rows.clamp(1, 150), trial.width);
    for (queries, keys, dim) in [(4, 1, 128), (6, 2, 24), (2, 2, 64), (16, 2, 64)] {
        let heads = Heads { queries, keys, dim };
        if trial.backend.fuses_causal_attention(heads) {
            compare(trial, heads, Tiling::Prompts, &[(0, len), (start, 9)], &|_| Ok(()))?;
            if trial.backend.has_long_prompt_kernel(heads) {
                compare(trial, heads, Tiling::LongPrompts, &[(0, len), (3 * start, 41), (start, 1)], &|_| Ok(()))?;
            }
            compare(trial, heads, Tiling::Decoding, &[(0, 1), (2 * start, 1), (len - 1, 1)], &|_| Ok(()))?;
        }
    }
    // So many sequences that a GPU splits the keys of none.
    let spans: Vec<_> = (0..64).map(|index| (3 * index, 1)).collect();
    let heads = Heads { queries: 16, keys: 8, dim: 64 };
    if trial.rows == Size::RAGGED.rows && trial.backend.fuses_causal_attention(heads) {
        compare(trial, heads, Tiling::Decoding, &spans, &|_| Ok(()))?;
    }
    Ok(())
}

pub(crate) fn check_rotation(trial: &mut Trial) -> Result<()> {
    let wide = trial.width.min(132).next_multiple_of(2);
    let few = trial.rows.clamp(1, 5);
    let cases = [(wide, few, true, false), (6, 100, false, true), (128, few, true, false), (64, few, true, true)];
    for (dim, len, normed, interleaved) in cases {
        let heads = Heads { queries: 2, keys: 1, dim };
        let (batch, mut caches) = random_batch(trial, heads, Tiling::Prompts, &[(0, len), (trial.rows, 1)])?;
        let (qkv, inputs) = trial.normal((len + 1, 4 * dim), trial.precision, 0.0, 2.0)?;
        let [query_gain, key_gain] = [(); 2].map(|()| trial.normal(dim, Precision::F32, 1.0, 0.2));
        let (gains, (frequencies, radians)) =
            ([query_gain?, key_gain?], trial.normal(dim / 2, Precision::F32, 0.0, 1.0)?);
        let mut queries = Vec::new();
        for (index, row) in inputs.chunks(dim).enumerate() {
            let ([span, position], head) = (batch.places[index / 4], index % 4);
            let mut row = if normed && head < 3 { rms_norm(row, &gains[head / 2].1) } else { row.to_vec() };
            for pair in (0..dim / 2).filter(|_| head < 3) {
                let (sin, cos) = f64::from(position as f32 * radians[pair] as f32).sin_cos();
                let (x, y) = if interleaved { (2 * pair, 2 * pair + 1) } else { (pair, pair + dim / 2) };
                (row[x], row[y]) = (1.25 * (row[x] * cos - row[y] * sin), 1.25 * (row[y] * cos + row[x] * sin));
            }
            let half = caches[span].len() / 2;
            match head {
                0 | 1 => queries.extend(row),
                _ => caches[span][(head - 2) * half + position * dim..][..dim].copy_from_slice(&row),
            }
        }
        let gains = normed.then_some([&gains[0].0, &gains[1].0]);
        let rotation = Rotation { gains, eps: EPS, frequencies: &frequencies, magnitude: 1.25, interleaved };
        let got = trial.backend.rotate(&qkv, rotation, &batch, 1)?;
        trial.expect("queries", &got, &queries)?;
        for (span, expected) in batch.spans.iter().zip(caches) {
            let cache = trial.backend.to_host(batch.cache_of(span, 1))?;
            let runs = batch.runs(span, 0..span.end());
            let written =
                runs.iter().map(|run| cache.narrow(2, run.start, run.len())).collect::<Result<Vec<_>, _>>()?;
            trial.expect("cache", &Tensor::cat(&written, 2)?, &expected)?;
        }
    }
    let scores = trial.backend.upload(vec![1.0; 2 * 3 * 5], (2, 3, 5), Precision::F32)?;
    trial.backend.mask_future(&scores, 4)?;
    let hidden = trial.backend.download(&scores)?.into_iter().map(|score| score == f32::NEG_INFINITY);
    trial.require(hidden.eq((0..30).map(|i| (2 + i / 5 % 3..4).contains(&(i % 5)))), "the wrong scores are masked")
}
