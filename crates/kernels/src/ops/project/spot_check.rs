//! Recomputes a few outputs of a real projection in f64.

use super::{Operands, PLAIN, Projection};
use crate::backend::Engine;
use crate::gpu::Launch;
use crate::ops::gemm::FaultFlag;
use crate::ops::matrix::reference::value;
use crate::rng::draw;
use crate::{Backend, Precision, Result};

const GPU_SAMPLES: usize = 32;
const CPU_SAMPLES: usize = 2;

/// A value, and how far from it a right answer may be.
pub(super) type Estimate = (f64, f64);

/// `silu(gate) * up`. The slope of SiLU is never above 1.1.
pub(super) fn gated((gate, gate_error): Estimate, (up, up_error): Estimate) -> Estimate {
    let silu = gate / (1.0 + (-gate).exp());
    (silu * up, 1.1 * gate_error * (up.abs() + up_error) + silu.abs() * up_error)
}

impl Backend {
    /// Raises `flag` with `label` if a sampled output is wrong. Outputs that should not be finite are passed over.
    pub fn spot_check_projection(
        &self,
        projection: Projection,
        seed: u64,
        flag: &FaultFlag,
        label: usize,
    ) -> Result<()> {
        let (shape, operands) = (projection.shape()?, self.projection_operands(projection)?);
        // Room for the rounding of operands and for any order of truncating sums, then for weights that underflow.
        let of_terms = shape.rounding(self.gpu().is_some()) + (64.0 + shape.k as f64) * 0.5f64.powi(24);
        let underflow = shape.precision.underflow();
        let (of_result, floor) = (2.0 * shape.output.roundoff() + 1e-6, shape.output.underflow());
        let limit: f64 = if shape.output == Precision::F16 { 6e4 } else { 1e37 };
        match &self.engine {
            _ if shape.flops() == 0 => Ok(()),
            Engine::Gpu(gpu) => gpu.launch(
                &Launch::new(&PLAIN, "spot_check_projection").grid(GPU_SAMPLES, 512),
                &[&operands, &flag.buffer()?, &label, &seed, &of_terms, &underflow, &of_result, &floor, &limit],
            ),
            Engine::Cpu(_) => {
                let Operands { x, residual, y, weights, pitch, .. } = operands;
                self.team.run(CPU_SAMPLES, &|sample| {
                    let index = (draw(seed, sample as u64) % (shape.tokens * shape.n) as u64) as usize;
                    let (token, row, mut inputs) = (index / shape.n, index % shape.n, vec![0.0; shape.k]);
                    x.read(token * shape.k, &mut inputs);
                    let product = |half: usize| {
                        let terms =
                            inputs.iter().zip(0..).map(|(x, at)| f64::from(*x) * value(&weights[half], row, at));
                        terms.fold((0.0, 0.0), |(sum, error), term| (sum + term, error + of_terms * term.abs()))
                    };
                    let (value, error) = if shape.gated { gated(product(0), product(1)) } else { product(0) };
                    let added = if shape.residual { residual.get(index).into() } else { 0f64 };
                    let size = value.abs() + added.abs();
                    let right = (f64::from(y.get(token * pitch + row)) - value - added).abs()
                        <= error + of_result * size + floor;
                    if size + error < limit && !right {
                        flag.raise(label);
                    }
                });
                Ok(())
            }
        }
    }
}
