//! The checksums of fixed weights. They are made at first use, so later damage to the weights shows too.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use candle_core::Tensor;

use super::{SEGMENT, sign};
use crate::backend::Engine;
use crate::cpu::lanes::with_lanes;
use crate::cpu::math::add_to;
use crate::gpu::{Launch, Source, cuda_source};
use crate::memory::Buffer;
use crate::ops::matrix::cpu::{flat, unpack_rows};
use crate::ops::matrix::{Matrix, Raw};
use crate::{Backend, Precision, Result, Simd};

const SOURCE: Source = cuda_source!("weight_sums.cu");
/// The rows in one task. It divides a segment.
const HEIGHT: usize = 128;

/// Those that have been made for the rows of one stored matrix.
#[derive(Clone, Default)]
pub(crate) struct WeightSums(Arc<Mutex<HashMap<Range<usize>, Tensor>>>);

impl Backend {
    /// `[segments, 2, k]`: down each column of each segment of rows, the signed sum and the sum of squares.
    pub(super) fn weight_sums(&self, weights: &Matrix) -> Result<Tensor> {
        let raw = self.raw(weights)?;
        let known = || weights.sums.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(sums) = known().get(&raw.stored_rows()) {
            return Ok(sums.clone());
        }
        let sums = self.sum_weights(std::slice::from_ref(weights), raw.rows)?;
        Ok(known().entry(raw.stored_rows()).or_insert(sums).clone())
    }

    /// The same for each `height` rows, one after the other. The CPU has a matrix for each, and a GPU one for all.
    pub(crate) fn sum_weights(&self, matrices: &[Matrix], height: usize) -> Result<Tensor> {
        let raws = matrices.iter().map(|matrix| self.raw(matrix)).collect::<Result<Vec<_>>>()?;
        let count = raws.iter().map(|raw| raw.rows).sum::<usize>() / height.max(1);
        let shape = (count * height.div_ceil(SEGMENT), 2, raws[0].columns);
        match &self.engine {
            Engine::Cpu(simd) => {
                let sums = raws.iter().flat_map(|raw| self.weight_sums_on_cpu(*simd, raw));
                self.upload(sums.collect(), shape, Precision::F32)
            }
            Engine::Gpu(gpu) => {
                let sums = self.zeros(shape, Precision::F32)?;
                let threads = count * height.div_ceil(HEIGHT) * raws[0].columns.div_ceil(8);
                let launch = Launch::new(&SOURCE, "weight_sums").threads_for(threads);
                gpu.launch(&launch, &[&raws[0], &Buffer::of(&sums)?, &HEIGHT, &height])?;
                Ok(sums)
            }
        }
    }

    fn weight_sums_on_cpu(&self, simd: Simd, matrix: &Raw) -> Vec<f32> {
        let Raw { rows, columns, .. } = *matrix;
        let totals = Mutex::new(vec![0.0; rows.div_ceil(SEGMENT) * 2 * columns]);
        self.team.run(rows.div_ceil(HEIGHT), &|task| {
            let top = task * HEIGHT;
            let mut sums = vec![0.0; 2 * columns];
            let (signed, squares) = sums.split_at_mut(columns);
            let mut runs = Vec::new();
            with_lanes!(simd, V => for row in top..rows.min(top + HEIGHT) {
                unpack_rows::<V>(matrix, row..row + 1, 0..columns, &mut runs);
                let factor = sign(row);
                for ((signed, square), value) in signed.iter_mut().zip(squares.iter_mut()).zip(flat(&runs)) {
                    *signed += factor * value;
                    *square += value * value;
                }
            });
            let mut totals = totals.lock().unwrap_or_else(PoisonError::into_inner);
            add_to(&mut totals[top / SEGMENT * 2 * columns..], &sums);
        });
        totals.into_inner().unwrap_or_else(PoisonError::into_inner)
    }
}
