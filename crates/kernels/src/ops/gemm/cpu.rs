//! Matrix products on the CPU. 16-bit operands are widened first, so all arithmetic is f32.

use rayon::prelude::*;

use super::Operands;
use crate::Simd;
use crate::memory::{Element, View};

/// An f32 matrix whose elements are `strides[0]` apart down a column and `strides[1]` apart along a row.
#[derive(Clone, Copy)]
pub(crate) struct Matrix<'a> {
    pub(super) values: &'a [f32],
    pub(super) strides: [usize; 2],
}

impl<'a> Matrix<'a> {
    pub(crate) fn row_major(values: &'a [f32], stride: usize) -> Self {
        Self { values, strides: [stride, 1] }
    }

    pub(crate) fn transposed(self) -> Self {
        Self { values: self.values, strides: [self.strides[1], self.strides[0]] }
    }

    fn holds(&self, rows: usize, columns: usize) -> bool {
        (rows - 1) * self.strides[0] + (columns - 1) * self.strides[1] < self.values.len()
    }
}

/// The sizes and settings of one product of non-empty f32 matrices.
#[derive(Clone, Copy)]
pub(crate) struct Product {
    pub(crate) simd: Simd,
    pub(crate) dims: [usize; 3],
    pub(crate) alpha: f32,
    pub(crate) accumulate: bool,
    pub(crate) parallel: bool,
}

impl Product {
    /// Writes or adds `alpha * a b` to the packed row-major `c`.
    pub(crate) fn run(self, a: Matrix, b: Matrix, c: &mut [f32]) {
        let [m, n, k] = self.dims;
        let c = &mut c[..m * n];
        assert!(a.holds(m, k) && b.holds(k, n), "a product left its operands");
        if self.simd == Simd::None {
            return self.run_portable(a, b, c);
        }
        // Packing does not pay for a few rows or columns.
        #[cfg(target_arch = "x86_64")]
        if self.simd == Simd::Avx2 && m.min(n) >= 16 {
            // SAFETY: `Backend::cpu` never keeps a level above the detected one.
            return unsafe { super::avx2::run(self, a, b, c) };
        }
        let parallelism = if self.parallel { gemm::Parallelism::Rayon(0) } else { gemm::Parallelism::None };
        let ([a_rows, a_columns], [b_rows, b_columns]) =
            (a.strides.map(usize::cast_signed), b.strides.map(usize::cast_signed));
        // SAFETY: all three slices cover their matrices, as checked above.
        #[rustfmt::skip]
        unsafe {
            gemm::gemm(
                m, n, k, c.as_mut_ptr(), 1, n.cast_signed(), self.accumulate,
                a.values.as_ptr(), a_columns, a_rows, b.values.as_ptr(), b_columns, b_rows,
                1.0, self.alpha, false, false, false, parallelism,
            );
        };
    }

    /// Shares no code with the others, so that it is a real second route.
    fn run_portable(self, a: Matrix, b: Matrix, c: &mut [f32]) {
        const ROWS: usize = 4;
        const COLUMNS: usize = 8;
        let [_, n, k] = self.dims;
        let at = |matrix: Matrix, row: usize, column: usize| {
            matrix.values[row * matrix.strides[0] + column * matrix.strides[1]]
        };
        let panels: Vec<[f32; COLUMNS]> = (0..n.div_ceil(COLUMNS) * k)
            .map(|index| std::array::from_fn(|column| at(b, index % k, (index / k * COLUMNS + column).min(n - 1))))
            .collect();
        let strip = |(index, c): (usize, &mut [f32])| {
            let last = c.len() / n - 1;
            let rows: Vec<[f32; ROWS]> =
                (0..k).map(|step| std::array::from_fn(|row| at(a, index * ROWS + row.min(last), step))).collect();
            for (panel, columns) in panels.chunks(k).enumerate() {
                let mut sums = [[0.0; COLUMNS]; ROWS];
                for (left, right) in rows.iter().zip(columns) {
                    for (sums, left) in sums.iter_mut().zip(left) {
                        sums.iter_mut().zip(right).for_each(|(sum, right)| *sum += left * right);
                    }
                }
                for (c, sums) in c.chunks_mut(n).zip(sums) {
                    for (c, sum) in c[panel * COLUMNS..].iter_mut().zip(sums) {
                        *c = self.alpha * sum + if self.accumulate { *c } else { 0.0 };
                    }
                }
            }
        };
        if self.parallel {
            c.par_chunks_mut(ROWS * n).enumerate().for_each(strip);
        } else {
            c.chunks_mut(ROWS * n).enumerate().for_each(strip);
        }
    }
}

/// One matrix of `view` as f32: in place if it is f32 already, and otherwise widened into `scratch`.
fn as_f32<'a>(simd: Simd, view: View<'a>, matrix: usize, scratch: &'a mut Vec<f32>) -> Matrix<'a> {
    let (stored, start) = (view.as_stored(), view.offset(matrix, 0, 0));
    let [_, _, rows, columns] = stored.dims;
    let packed = if view.buffer.element == Element::F32 {
        // SAFETY: the buffer is a live f32 tensor, and a product does not write to its inputs.
        let all = unsafe { std::slice::from_raw_parts(view.buffer.address as *const f32, view.buffer.len) };
        Matrix::row_major(&all[start..], stored.strides[2])
    } else {
        scratch.resize(rows * columns, 0.0);
        scratch.par_chunks_mut(columns).with_min_len(64).enumerate().for_each(|(row, values)| {
            simd.run(
                #[inline(always)]
                || stored.buffer.read(stored.offset(matrix, row, 0), values),
            );
        });
        Matrix::row_major(scratch, columns)
    };
    if view.is_transposed() { packed.transposed() } else { packed }
}

pub(super) fn gemm(simd: Simd, operands: &Operands) {
    let Operands { a, b, c, bias, alpha, accumulate, .. } = *operands;
    let ([_, _, m, n], matrices) = (c.dims, c.matrices());
    let parallel = matrices < rayon::current_num_threads();
    let product =
        Product { simd, dims: [m, n, a.dims[3]], alpha, accumulate: accumulate || bias.is_present(), parallel };
    let in_place = c.buffer.element == Element::F32 && c.as_stored().strides[2] == n;
    (0..matrices).into_par_iter().for_each(|matrix| {
        let (mut a_scratch, mut b_scratch, mut c_scratch) = (Vec::new(), Vec::new(), Vec::new());
        let result = if in_place {
            let first = (c.buffer.address as *mut f32).wrapping_add(c.offset(matrix, 0, 0));
            // SAFETY: this matrix is a packed part of a live f32 tensor, which no other task or operand overlaps.
            unsafe { std::slice::from_raw_parts_mut(first, m * n) }
        } else {
            c_scratch = if accumulate { c.read_matrix(matrix) } else { vec![0.0; m * n] };
            &mut c_scratch[..]
        };
        if bias.is_present() {
            result.par_chunks_mut(n).with_min_len(64).for_each(|row| bias.read(0, row));
        }
        product.run(as_f32(simd, a, matrix, &mut a_scratch), as_f32(simd, b, matrix, &mut b_scratch), result);
        if !in_place {
            simd.run(
                #[inline(always)]
                || c.write_matrix(matrix, &c_scratch),
            );
        }
    });
}
