//! The check of any one product, whose operands may change from call to call. It reads all three matrices once more.

use candle_core::Tensor;

use super::{Tolerance, sign};
use crate::backend::Engine;
use crate::cpu::math::dot;
use crate::flag::FaultFlag;
use crate::gpu::{Launch, Source, cuda_source, lanes};
use crate::memory::{Buffer, View};
use crate::ops::gemm::Gemm;
use crate::{Backend, Error, Precision, Result, Simd};

const SOURCE: Source = cuda_source!("line_sums.cu");
/// Added to each square, since it may have underflowed where its product with a large factor would not.
const SMALLEST_SQUARE: f32 = 1e-36;
/// The stored rows in one task, when the sums run down them.
const HEIGHT: usize = 128;
/// The rows that a warp takes, when they run along them.
const ROWS: usize = 4;

/// For each row of a matrix, the signed sum of its values and the sum of their squares.
pub struct LineSums(Tensor);

impl Backend {
    /// The sums of what `gemm` adds its product to. Call it before the product is computed.
    pub fn checksum_addend(&self, gemm: Gemm) -> Result<Option<LineSums>> {
        let addend = gemm.bias.or(gemm.accumulate.then_some(gemm.c));
        addend.map(|addend| self.line_sums(self.view(addend)?, None)).transpose()
    }

    /// Raises `flag` with `label` if any output of `gemm`, which has no batch, is wrong. Rounding the operands gave each
    /// term a relative error of up to `operand_error`.
    pub fn checksum_gemm(
        &self,
        gemm: Gemm,
        addend: Option<&LineSums>,
        operand_error: f64,
        flag: &FaultFlag,
        label: usize,
    ) -> Result<()> {
        let shape = self.gemm_shape(gemm)?;
        let of_b = self.line_sums(self.view(gemm.b)?, None)?;
        let LineSums(expected) = self.line_sums(self.view(gemm.a)?, Some(&of_b))?;
        let LineSums(found) = self.line_sums(self.view(gemm.c)?, None)?;
        let [expected, found] = [Buffer::of(&expected)?, Buffer::of(&found)?];
        let added = addend.map_or(Ok(Buffer::ABSENT), |LineSums(added)| Buffer::of(added))?;
        let mut tolerance = Tolerance::new(shape.n, shape.k, operand_error, shape.output);
        if addend.is_some() {
            // A library may round the product before it adds to it.
            tolerance.of_outputs *= 2.0;
        }
        let alpha = gemm.alpha;
        if let Engine::Gpu(gpu) = &self.engine {
            let launch = kernel("compare_sums", found, 1).threads_for(shape.m);
            return gpu.launch(&launch, &[&expected, &found, &added, &alpha, &tolerance, &flag.buffer()?, &label]);
        }
        let pair = |sums: Buffer, row: usize| [sums.get(2 * row), sums.get(2 * row + 1)];
        for row in 0..shape.m {
            let [product, outputs] = [pair(expected, row), pair(found, row)];
            let other = if added.is_present() { pair(added, if added.len > 2 { row } else { 0 }) } else { [0.0; 2] };
            let expected = [alpha * product[0], alpha * alpha * product[1]];
            if tolerance.is_broken_by(expected, [outputs[0] - other[0], outputs[1] + other[1]]) {
                flag.raise(label);
            }
        }
        Ok(())
    }

    /// With `weights`, a column's two sums there take the place of its sign and of 1.
    fn line_sums(&self, matrix: View, weights: Option<&LineSums>) -> Result<LineSums> {
        let [_, _, rows, columns] = matrix.dims;
        if matrix.matrices() != 1 || rows * columns == 0 {
            return Err(Error::input("a checksum takes one matrix that is not empty"));
        }
        let weights = self.optional_f32(weights.map(|LineSums(weights)| weights), 2 * columns)?;
        let gpu = match &self.engine {
            Engine::Gpu(gpu) => gpu,
            Engine::Cpu(simd) => {
                return self.upload(line_sums_on_cpu(*simd, matrix, weights), (rows, 2), Precision::F32).map(LineSums);
            }
        };
        let stored = matrix.as_stored();
        let lanes = lanes(8, stored.dims[3] | stored.strides[2], &[stored.buffer]);
        let sums = if matrix.is_transposed() {
            self.zeros((rows, 2), Precision::F32)
        } else {
            self.output((rows, 2), Precision::F32)
        }?;
        let result = Buffer::of(&sums)?;
        if matrix.is_transposed() {
            let blocks = columns.div_ceil(HEIGHT) * rows.div_ceil(32 * lanes);
            let launch = kernel("sum_down_columns", stored.buffer, lanes).blocks(blocks);
            gpu.launch(&launch, &[&stored, &weights, &result, &HEIGHT])?;
        } else {
            gpu.launch(
                &kernel("sum_rows", stored.buffer, lanes).warps_for(rows.div_ceil(ROWS)),
                &[&stored, &weights, &result],
            )?;
        }
        Ok(LineSums(sums))
    }
}

fn kernel(name: &'static str, values: Buffer, lanes: usize) -> Launch {
    Launch::new(&SOURCE, name).element("ELEMENT", values.element).constant("LANES", lanes)
}

fn line_sums_on_cpu(simd: Simd, matrix: View, weights: Buffer) -> Vec<f32> {
    let [_, _, rows, columns] = matrix.dims;
    let factors = |column: usize| {
        if weights.is_present() { (weights.get(2 * column), weights.get(2 * column + 1)) } else { (sign(column), 1.0) }
    };
    let (of_values, of_squares): (Vec<f32>, Vec<f32>) = (0..columns).map(factors).unzip();
    let stored = matrix.as_stored();
    let parts = if matrix.is_transposed() {
        simd.map(
            rows,
            2 * HEIGHT,
            #[inline(always)]
            |range| {
                let mut sums = vec![[0.0; 2]; range.len()];
                let mut values = vec![0.0; range.len()];
                for column in 0..columns {
                    stored.buffer.read(stored.offset(0, column, range.start), &mut values);
                    for (sums, value) in sums.iter_mut().zip(&values) {
                        sums[0] += value * of_values[column];
                        sums[1] += (value * value + SMALLEST_SQUARE) * of_squares[column];
                    }
                }
                sums
            },
        )
    } else {
        simd.map_rows(
            rows,
            columns,
            #[inline(always)]
            |range| {
                let mut sums = Vec::new();
                let mut values = vec![0.0; columns];
                for row in range {
                    stored.buffer.read(stored.offset(0, row, 0), &mut values);
                    let signed = dot(&values, &of_values);
                    for value in &mut values {
                        *value = *value * *value + SMALLEST_SQUARE;
                    }
                    sums.push([signed, dot(&values, &of_squares)]);
                }
                sums
            },
        )
    };
    parts.concat().into_flattened()
}
