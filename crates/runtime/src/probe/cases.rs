//! The products of the start-up probe.

use sconce_kernels::ops::gemm::GemmShape;

use super::Job;
use crate::fault::{self, Target};
use crate::options::RuntimeOptions;
use crate::{Precision, Route};

/// The products that every route is tried on: a small one with odd tails, then a long one, then the other layouts.
pub(crate) fn cases(precision: Precision, on_gpu: bool, dense_only: bool) -> [(&'static str, GemmShape); 4] {
    let long =
        if on_gpu { GemmShape::plain(128, 4096, 4096, precision) } else { GemmShape::plain(32, 48, 4096, precision) };
    let odd = GemmShape { transposed: [false, true], bias: !dense_only, ..GemmShape::plain(19, 35, 37, precision) };
    let gradient = GemmShape { transposed: [true, false], ..GemmShape::plain(72, 136, 1028, precision) };
    let batched = GemmShape { batch: [1, 3], transposed: [false, true], ..GemmShape::plain(65, 65, 72, precision) };
    if dense_only {
        return [("odd tails", odd), ("plain", long), ("transposed", gradient), ("batched", batched)];
    }
    let gradient = GemmShape { output: Precision::F32, accumulate: true, ..gradient };
    [
        ("odd tails", odd),
        ("plain", long),
        ("transposed", gradient),
        ("batched", GemmShape { padding: [8, 8, 7], ..batched }),
    ]
}

pub(crate) fn gemm_job(options: &RuntimeOptions, route: Route, shape: GemmShape, seed: u64, timed: bool) -> Job {
    let target = Target { site: None, route: Some(route), precision: shape.input, k: shape.k, earlier: None };
    Job::Gemm { route, shape, symptom: fault::symptom(&options.faults, target), seed, timed }
}
