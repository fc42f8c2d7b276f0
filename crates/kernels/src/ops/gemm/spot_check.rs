//! Recomputes a few outputs of a real product in f64, on the device and without waiting for it.

use candle_core::Tensor;

use super::{FaultFlag, Gemm, Operands, Route};
use crate::backend::Engine;
use crate::gpu::{Launch, Source, cuda_source};
use crate::memory::{Buffer, View};
use crate::rng::draw;
use crate::{Backend, Precision, Result};

const SOURCE: Source = cuda_source!("spot_check_gemm.cu");
/// Outputs checked in each product. The CPU checks every pass, so it can afford fewer.
const GPU_SAMPLES: usize = 32;
const CPU_SAMPLES: usize = 8;

/// The outputs chosen for a spot check, and what they held before an accumulating product.
pub struct GemmSample {
    seed: u64,
    route: Route,
    before: Option<Tensor>,
}

/// The first sample is the last element, where tails go wrong. Its twin is in the CUDA source.
fn position(c: &View, seed: u64, sample: usize) -> (usize, usize, usize) {
    let [_, _, rows, columns] = c.dims;
    let len = c.matrices() * rows * columns;
    let index = if sample == 0 { len - 1 } else { (draw(seed, sample as u64) % len as u64) as usize };
    (index / columns / rows, index / columns % rows, index % columns)
}

impl Backend {
    /// Chooses the outputs to check. Call it before the product is computed.
    pub fn sample_gemm(&self, gemm: Gemm, route: Route, seed: u64) -> Result<GemmSample> {
        let c = self.view(gemm.c)?;
        let before = match &self.engine {
            _ if !gemm.accumulate || gemm.c.elem_count() == 0 => None,
            Engine::Cpu(_) => {
                let values = (0..CPU_SAMPLES)
                    .map(|sample| position(&c, seed, sample))
                    .map(|(matrix, row, column)| c.get(matrix, row, column));
                Some(self.upload(values.collect(), CPU_SAMPLES, Precision::F32)?)
            }
            Engine::Gpu(gpu) => {
                let values = self.output(GPU_SAMPLES, Precision::F32)?;
                gpu.launch(
                    &Launch::new(&SOURCE, "sample_outputs")
                        .element("INPUT", self.view(gemm.a)?.buffer.element)
                        .grid(1, GPU_SAMPLES),
                    &[&c, &Buffer::of(&values)?, &seed],
                )?;
                Some(values)
            }
        };
        Ok(GemmSample { seed, route, before })
    }

    /// Raises `flag` with `label` if a sampled output is wrong. Outputs that should not be finite are passed over.
    pub fn spot_check_gemm(&self, gemm: Gemm, sample: &GemmSample, flag: &FaultFlag, label: usize) -> Result<()> {
        let Operands { a, b, c, bias, alpha, precisions: [_, output], .. } = self.operands(gemm)?;
        if gemm.c.elem_count() == 0 {
            return Ok(());
        }
        let (k, before) = (a.dims[3], sample.before.as_ref().map_or(Ok(Buffer::ABSENT), Buffer::of)?);
        // Shares of the result and of the sum of its terms' magnitudes: wide enough for any order of truncating sums.
        let of_result = 2.0 * output.roundoff() + k as f64 * 0.5f64.powi(23);
        let of_terms = (64.0 + k as f64) * 0.5f64.powi(25) + sample.route.operand_error();
        let floor = output.underflow();
        let limit = if output == Precision::F16 { 6e4 } else { 1e37 };
        match &self.engine {
            Engine::Cpu(_) => {
                for index in 0..CPU_SAMPLES {
                    let (matrix, row, column) = position(&c, sample.seed, index);
                    let (left, right) = (a.offset(matrix, row, 0), b.offset(matrix, 0, column));
                    let term = |step| {
                        f64::from(a.buffer.get(left + step * a.strides[3]))
                            * f64::from(b.buffer.get(right + step * b.strides[2]))
                    };
                    let (sum, terms) =
                        (0..k).map(term).fold((0.0, 0.0), |(sum, terms), term| (sum + term, terms + term.abs()));
                    let added = if bias.is_present() {
                        bias.get(column)
                    } else if before.is_present() {
                        before.get(index)
                    } else {
                        0.0
                    };
                    let (product, added) = (f64::from(alpha) * sum, f64::from(added));
                    let size = product.abs() + added.abs();
                    let tolerance = of_result * size + of_terms * terms * f64::from(alpha.abs()) + floor;
                    let right = (f64::from(c.get(matrix, row, column)) - product - added).abs() <= tolerance;
                    if size < limit && terms < 1e37 && !right {
                        flag.raise(label);
                    }
                }
                Ok(())
            }
            Engine::Gpu(gpu) => gpu.launch(
                &Launch::new(&SOURCE, "spot_check_gemm")
                    .element("INPUT", a.buffer.element)
                    .grid(GPU_SAMPLES, k.div_ceil(4).next_multiple_of(32).min(1024)),
                &[
                    &a,
                    &b,
                    &c,
                    &bias,
                    &before,
                    &flag.buffer()?,
                    &label,
                    &sample.seed,
                    &alpha,
                    &of_result,
                    &of_terms,
                    &floor,
                    &limit,
                ],
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Simd;

    #[test]
    fn a_route_may_take_subnormal_operands_for_zero_and_no_others() -> Result<()> {
        let backend = Backend::cpu(Simd::detect());
        let zero_is_rejected = |[a, b]: [f32; 2]| -> Result<bool> {
            let [a, b, c] = [a, b, 0.0].map(|value| backend.upload(vec![value], (1, 1), Precision::Bf16).unwrap());
            let (gemm, flag) = (Gemm::new(&a, &b, &c), FaultFlag::new(&backend)?);
            backend.spot_check_gemm(gemm, &backend.sample_gemm(gemm, Route::Amx, 0)?, &flag, 0)?;
            Ok(flag.read(&backend)?.is_some())
        };
        assert!(!zero_is_rejected([1e-39, 1e4])?);
        assert!(zero_is_rejected([1e-30, 1e4])?);
        Ok(())
    }
}
