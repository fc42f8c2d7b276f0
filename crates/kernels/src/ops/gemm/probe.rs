//! A product whose every output is known, at any size.
//!
//! The rows of `a` repeat every 13 and the columns of `b` every 17, so the result repeats a 13 by 17 table that the host
//! works out in f64 in a millisecond. The periods are prime, so a misplaced tile does not land on equal values. Outputs
//! and the padding around operands start as NaN.

use candle_core::Tensor;

use super::{Gemm, GemmShape};
use crate::{Backend, Error, Precision, Result, Rng};

const ROW_PERIOD: usize = 13;
const COLUMN_PERIOD: usize = 17;
/// Keeps sums over a long inner dimension inside the range of f16.
const ALPHA: f32 = 0.125;

/// What the operands hold. A route must pass with both.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pattern {
    /// Positive values with full mantissas. Nothing cancels, so a wrong tile, a narrow accumulator or TF32 stands out.
    SameSign,
    /// Small integers of both signs, whose sums are exact. Some rows hold a NaN, which must reach those rows only.
    Integers,
}

impl Pattern {
    /// Both patterns.
    pub const ALL: [Self; 2] = [Self::SameSign, Self::Integers];

    fn draw(self, rng: &mut Rng, precision: Precision) -> f32 {
        let bits = rng.bits() as u32;
        match self {
            // In [0.5, 1), with the 13 bits that TF32 drops just under half full, so that its errors add up.
            Self::SameSign => precision.round(f32::from_bits(0x3f00_0c00 | (bits & 0x007f_e3ff))),
            Self::Integers => (bits % 7) as f32 - 3.0,
        }
    }
}

/// Operands to multiply, and the answer.
pub struct GemmProbe {
    pub(super) operands: [Tensor; 3],
    bias: Option<Tensor>,
    alpha: f32,
    accumulate: bool,
    pub(super) expected: Tensor,
    tolerance: Tensor,
}

impl GemmProbe {
    /// Builds the operands of `shape` on the device. With `tf32`, TF32's rounding is allowed for.
    pub fn new(backend: &Backend, shape: &GemmShape, pattern: Pattern, seed: u64, tf32: bool) -> Result<Self> {
        Self::scaled_by(ALPHA, backend, shape, pattern, seed, tf32)
    }

    /// For a kernel that has no factor. In f16, its inner dimension must stay under 100,000.
    pub(crate) fn unscaled(backend: &Backend, shape: &GemmShape, pattern: Pattern) -> Result<Self> {
        Self::scaled_by(1.0, backend, shape, pattern, 0, false)
    }

    fn scaled_by(
        alpha: f32,
        backend: &Backend,
        shape: &GemmShape,
        pattern: Pattern,
        seed: u64,
        tf32: bool,
    ) -> Result<Self> {
        let GemmShape { batch: [outer, inner], m, n, k, input, output, .. } = *shape;
        let mut rng = Rng::new(seed);
        let mut draw = |len: usize, precision| (0..len).map(|_| pattern.draw(&mut rng, precision)).collect::<Vec<_>>();
        let (mut rows, columns) = (draw(ROW_PERIOD * k, input), draw(COLUMN_PERIOD * k, input));
        let (bias, before) = (draw(COLUMN_PERIOD, output), draw(ROW_PERIOD * COLUMN_PERIOD, output));
        if pattern == Pattern::Integers {
            // At both ends of a row, where a kernel that reads past a neighbouring row's tail would find it.
            (rows[5 * k], rows[6 * k - 1]) = (f32::NAN, f32::NAN);
        }

        let accumulation = match (pattern, input) {
            (Pattern::Integers, _) => 0.0,
            (_, Precision::F32) => {
                (4.0 + (k as f64).sqrt()) * 0.5f64.powi(22) + if tf32 { 0.5f64.powi(9) } else { 0.0 }
            }
            // Tensor cores truncate as they add, so their error grows with `k` itself.
            _ => (16.0 + k as f64) * 0.5f64.powi(24),
        };
        let (expected, tolerance): (Vec<f32>, Vec<f32>) = (0..ROW_PERIOD * COLUMN_PERIOD)
            .map(|index| {
                let (row, column) = (index / COLUMN_PERIOD, index % COLUMN_PERIOD);
                let added = if shape.bias {
                    bias[column]
                } else if shape.accumulate {
                    before[index]
                } else {
                    0.0
                };
                let product = f64::from(alpha) * dot(&rows[row * k..][..k], &columns[column * k..][..k]);
                // A library may round the product before it adds to it.
                let size = product.abs() + f64::from(added.abs());
                ((product + f64::from(added)) as f32, ((2.0 * output.roundoff() + accumulation) * size + 1e-9) as f32)
            })
            .unzip();

        let table = |values: Vec<f32>, rows: usize| {
            let columns = values.len() / rows;
            backend.upload(values, (rows, columns), Precision::F32)
        };
        let matrices = |operand: usize, [rows, columns]: [usize; 2], precision| {
            let transposed = shape.transposed.get(operand) == Some(&true);
            let (lines, length) = if transposed { (columns, rows) } else { (rows, columns) };
            let padded =
                backend.on_trial().output((outer, inner, lines, length + shape.padding[operand]), precision)?;
            let stored = padded.narrow(3, 0, length)?;
            Ok::<_, Error>(if transposed { stored.t()? } else { stored })
        };
        let (a, b, c) = (matrices(0, [m, k], input)?, matrices(1, [k, n], input)?, matrices(2, [m, n], output)?);
        backend.fill_periodic(&a, &table(rows, ROW_PERIOD)?, [1, 0])?;
        backend.fill_periodic(&b.t()?, &table(columns, COLUMN_PERIOD)?, [1, 0])?;
        if shape.accumulate {
            backend.fill_periodic(&c, &table(before, ROW_PERIOD)?, [1, 1])?;
        }
        let bias =
            shape.bias.then(|| backend.upload(bias.into_iter().cycle().take(n).collect(), n, output)).transpose()?;
        let (expected, tolerance) = (table(expected, ROW_PERIOD)?, table(tolerance, ROW_PERIOD)?);
        Ok(Self { operands: [a, b, c], bias, alpha, accumulate: shape.accumulate, expected, tolerance })
    }

    /// The product to compute, once.
    pub fn gemm(&self) -> Gemm<'_> {
        let [a, b, c] = &self.operands;
        Gemm { a, b, c, bias: self.bias.as_ref(), alpha: self.alpha, accumulate: self.accumulate, addend: None }
    }

    /// Compares every output. Returns the worst error as a share of its tolerance, or an error if that is above 1.
    pub fn verdict(&self, backend: &Backend) -> Result<f64> {
        match backend.compare_periodic(&self.operands[2], &self.expected, &self.tolerance, [1, 1])? {
            share if share <= 1.0 => Ok(share.into()),
            f32::INFINITY => Err(Error::failed("non-finite or unwritten values")),
            share => Err(Error::failed(format!("wrong values, {share:.1} times the tolerance"))),
        }
    }
}

fn dot(a: &[f32], b: &[f32]) -> f64 {
    let mut lanes = [0.0; 8];
    for (a, b) in a.chunks(8).zip(b.chunks(8)) {
        lanes.iter_mut().zip(a.iter().zip(b)).for_each(|(sum, (a, b))| *sum += f64::from(*a) * f64::from(*b));
    }
    lanes.iter().sum()
}
