//! One task takes a head, and keeps a block of its scores in cache.

use super::AttentionShape;
use crate::Simd;
use crate::cpu::math::{dot, exp};
use crate::memory::Buffer;
use crate::ops::gemm::cpu::{Matrix, Product};
use crate::ops::softmax::Visibility;

/// Scores held at once.
const BLOCK_ELEMENTS: usize = 1 << 17;

/// One head of one sequence.
#[derive(Clone, Copy)]
pub(super) struct Head {
    pub(super) shape: AttentionShape,
    pub(super) index: usize,
}

impl Head {
    #[inline(always)]
    pub(super) fn sequence(self) -> usize {
        self.index / self.shape.heads
    }

    /// Where `token` starts in a buffer whose rows have `parts` groups of all heads.
    #[inline(always)]
    pub(super) fn offset(self, parts: usize, part: usize, token: usize) -> usize {
        let AttentionShape { tokens, heads, head_dim, .. } = self.shape;
        (((self.index / heads * tokens + token) * parts + part) * heads + self.index % heads) * head_dim
    }

    #[inline(always)]
    pub(super) fn read(self, buffer: Buffer, parts: usize, part: usize) -> Vec<f32> {
        let mut values = vec![0.0; self.shape.tokens * self.shape.head_dim];
        for (token, row) in values.chunks_mut(self.shape.head_dim).enumerate() {
            buffer.read(self.offset(parts, part, token), row);
        }
        values
    }

    #[inline(always)]
    fn write(self, buffer: Buffer, parts: usize, part: usize, values: &[f32]) {
        for (token, row) in values.chunks(self.shape.head_dim).enumerate() {
            buffer.write(self.offset(parts, part, token), row);
        }
    }
}

fn block_rows(tokens: usize) -> usize {
    (BLOCK_ELEMENTS / tokens).clamp(1, tokens)
}

fn product(simd: Simd, dims: [usize; 3], alpha: f32, accumulate: bool) -> Product {
    Product { simd, dims, alpha, accumulate, parallel: false }
}

pub(super) fn forward(
    simd: Simd,
    shape: AttentionShape,
    visibility: Visibility,
    qkv: Buffer,
    output: Buffer,
    log_sums: Buffer,
) {
    let AttentionShape { tokens, head_dim, .. } = shape;
    simd.map(
        shape.batch * shape.heads,
        1,
        #[inline(always)]
        |heads| {
            let head = Head { shape, index: heads.start };
            let (queries, keys, values) = (head.read(qkv, 3, 0), head.read(qkv, 3, 1), head.read(qkv, 3, 2));
            let (keys, values) = (Matrix::row_major(&keys, head_dim), Matrix::row_major(&values, head_dim));
            let (mut scores, mut context) = (vec![0.0; block_rows(tokens) * tokens], vec![0.0; tokens * head_dim]);
            for first in (0..tokens).step_by(block_rows(tokens)) {
                let rows = block_rows(tokens).min(tokens - first);
                let queries = Matrix::row_major(&queries[first * head_dim..], head_dim);
                product(simd, [rows, tokens, head_dim], shape.scale(), false).run(
                    queries,
                    keys.transposed(),
                    &mut scores,
                );
                for (row, scores) in scores.chunks_mut(tokens).take(rows).enumerate() {
                    let log_sum = visibility.softmax(head.sequence(), first + row, scores);
                    log_sums.write(head.index * tokens + first + row, &[log_sum]);
                }
                product(simd, [rows, head_dim, tokens], 1.0, false).run(
                    Matrix::row_major(&scores, tokens),
                    values,
                    &mut context[first * head_dim..],
                );
            }
            head.write(output, 1, 0, &context);
        },
    );
}

pub(super) fn backward(
    simd: Simd,
    shape: AttentionShape,
    visibility: Visibility,
    [qkv, output, log_sums, gradient]: [Buffer; 4],
    target: Buffer,
) {
    let (AttentionShape { tokens, head_dim, .. }, scale) = (shape, shape.scale());
    simd.map(
        shape.batch * shape.heads,
        1,
        #[inline(always)]
        |heads| {
            let head = Head { shape, index: heads.start };
            let (queries, keys, values) = (head.read(qkv, 3, 0), head.read(qkv, 3, 1), head.read(qkv, 3, 2));
            let (keys, values) = (Matrix::row_major(&keys, head_dim), Matrix::row_major(&values, head_dim));
            let (context, grads) = (head.read(output, 1, 0), head.read(gradient, 1, 0));
            let [mut weights, mut weight_grads] = [(); 2].map(|()| vec![0.0; block_rows(tokens) * tokens]);
            let [mut dq, mut dk, mut dv] = [(); 3].map(|()| vec![0.0; tokens * head_dim]);
            for first in (0..tokens).step_by(block_rows(tokens)) {
                let (rows, start) = (block_rows(tokens).min(tokens - first), first * head_dim);
                let (block_queries, block_grads) =
                    (Matrix::row_major(&queries[start..], head_dim), Matrix::row_major(&grads[start..], head_dim));
                product(simd, [rows, tokens, head_dim], scale, false).run(
                    block_queries,
                    keys.transposed(),
                    &mut weights,
                );
                product(simd, [rows, tokens, head_dim], 1.0, false).run(
                    block_grads,
                    values.transposed(),
                    &mut weight_grads,
                );
                for (token, (weights, weight_grads)) in
                    (first..first + rows).zip(weights.chunks_mut(tokens).zip(weight_grads.chunks_mut(tokens)))
                {
                    let own = token * head_dim..(token + 1) * head_dim;
                    let (log_sum, mean) =
                        (log_sums.get(head.index * tokens + token), dot(&grads[own.clone()], &context[own]));
                    visibility.apply(head.sequence(), token, weights);
                    for (weight, grad) in weights.iter_mut().zip(weight_grads) {
                        *weight = exp(*weight - log_sum);
                        *grad = *weight * (*grad - mean);
                    }
                }
                let (weights, score_grads) =
                    (Matrix::row_major(&weights, tokens), Matrix::row_major(&weight_grads, tokens));
                product(simd, [rows, head_dim, tokens], scale, false).run(score_grads, keys, &mut dq[start..]);
                product(simd, [tokens, head_dim, rows], scale, first > 0).run(
                    score_grads.transposed(),
                    block_queries,
                    &mut dk,
                );
                product(simd, [tokens, head_dim, rows], 1.0, first > 0).run(weights.transposed(), block_grads, &mut dv);
            }
            for (part, values) in [dq, dk, dv].iter().enumerate() {
                head.write(target, 3, part, values);
            }
        },
    );
}
