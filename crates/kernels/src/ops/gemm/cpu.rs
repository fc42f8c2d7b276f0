//! Matrix products on the CPU. Sums are always f32, and operands are widened to it unless a route takes bf16.

use rayon::prelude::*;

use super::Operands;
#[cfg(target_arch = "x86_64")]
use super::{Route, packed};
use crate::Simd;
use crate::memory::{Buffer, Element, View};

/// A matrix whose elements are `strides[0]` apart down a column and `strides[1]` apart along a row.
#[derive(Clone, Copy)]
pub(crate) struct Matrix<'a, T = f32> {
    pub(super) values: &'a [T],
    pub(super) strides: [usize; 2],
}

impl<'a, T> Matrix<'a, T> {
    pub(crate) fn row_major(values: &'a [T], stride: usize) -> Self {
        Self { values, strides: [stride, 1] }
    }

    /// One matrix of `view`, whose elements are as wide as `T`.
    fn in_place(view: View<'a>, matrix: usize) -> Self {
        let Buffer { address, len, element, .. } = view.buffer;
        assert_eq!(element.bytes(), size_of::<T>(), "a product mistook its operand's type");
        // SAFETY: the buffer is a live tensor of floats, and a product does not write to its inputs.
        let all = unsafe { std::slice::from_raw_parts(address as *const T, len) };
        let stored = Self::row_major(&all[view.offset(matrix, 0, 0)..], view.as_stored().strides[2]);
        if view.is_transposed() { stored.transposed() } else { stored }
    }

    pub(crate) fn transposed(self) -> Self {
        Self { values: self.values, strides: [self.strides[1], self.strides[0]] }
    }

    pub(super) fn holds(&self, rows: usize, columns: usize) -> bool {
        (rows - 1) * self.strides[0] + (columns - 1) * self.strides[1] < self.values.len()
    }
}

/// The sizes and settings of one product of non-empty matrices.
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
        #[cfg(target_arch = "x86_64")]
        if packed::suits(self) {
            let output = packed::Output::new(Buffer::of_slice(c), n, Buffer::ABSENT, self.accumulate);
            return packed::in_f32(self, a, b, output);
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
    if view.buffer.element == Element::F32 {
        return Matrix::in_place(view, matrix);
    }
    let stored = view.as_stored();
    let [_, _, rows, columns] = stored.dims;
    scratch.resize(rows * columns, 0.0);
    scratch.par_chunks_mut(columns).with_min_len(64).enumerate().for_each(|(row, values)| {
        simd.run(
            #[inline(always)]
            || stored.buffer.read(stored.offset(matrix, row, 0), values),
        );
    });
    let widened = Matrix::row_major(scratch, columns);
    if view.is_transposed() { widened.transposed() } else { widened }
}

impl<'a> Operands<'a> {
    /// The product of each pair of matrices. Where those are enough for all threads, each has one.
    fn product(&self, simd: Simd) -> Product {
        let ([_, _, m, n], k) = (self.c.dims, self.a.dims[3]);
        let parallel = self.c.matrices() < rayon::current_num_threads();
        Product { simd, dims: [m, n, k], alpha: self.alpha, accumulate: self.accumulate, parallel }
    }

    #[cfg(target_arch = "x86_64")]
    fn output(&self, matrix: usize) -> packed::Output<'a> {
        let start = self.c.offset(matrix, 0, 0);
        let c = self.c.buffer.part(start, self.c.buffer.len - start);
        packed::Output::new(c, self.c.strides[2], self.bias, self.accumulate)
    }
}

/// By one of the routes that multiply bf16 as it is stored.
#[cfg(target_arch = "x86_64")]
pub(super) fn gemm_in_bf16(route: Route, operands: &Operands) {
    let product = operands.product(Simd::Avx512);
    (0..operands.c.matrices()).into_par_iter().for_each(|matrix| {
        let (a, b) = (Matrix::in_place(operands.a, matrix), Matrix::in_place(operands.b, matrix));
        packed::in_bf16(route, product, a, b, operands.output(matrix));
    });
}

pub(super) fn gemm(simd: Simd, operands: &Operands) {
    let product = operands.product(simd);
    (0..operands.c.matrices()).into_par_iter().for_each(|matrix| {
        let (mut a_scratch, mut b_scratch) = (Vec::new(), Vec::new());
        let a = as_f32(simd, operands.a, matrix, &mut a_scratch);
        let b = as_f32(simd, operands.b, matrix, &mut b_scratch);
        #[cfg(target_arch = "x86_64")]
        if packed::suits(product) {
            return packed::in_f32(product, a, b, operands.output(matrix));
        }
        through_f32_rows(product, a, b, operands, matrix);
    });
}

/// For the kernels that take no bias, and write only packed rows of f32.
fn through_f32_rows(product: Product, a: Matrix, b: Matrix, operands: &Operands, matrix: usize) {
    let Operands { c, bias, accumulate, .. } = *operands;
    let [m, n, _] = product.dims;
    let in_place = c.buffer.element == Element::F32 && c.as_stored().strides[2] == n;
    let mut scratch = Vec::new();
    let result = if in_place {
        let first = (c.buffer.address as *mut f32).wrapping_add(c.offset(matrix, 0, 0));
        // SAFETY: this matrix is a packed part of a live f32 tensor, which no other task or operand overlaps.
        unsafe { std::slice::from_raw_parts_mut(first, m * n) }
    } else {
        scratch = if accumulate { c.read_matrix(matrix) } else { vec![0.0; m * n] };
        &mut scratch[..]
    };
    if bias.is_present() {
        result.par_chunks_mut(n).with_min_len(64).for_each(|row| bias.read(0, row));
    }
    Product { accumulate: accumulate || bias.is_present(), ..product }.run(a, b, result);
    if !in_place {
        product.simd.run(
            #[inline(always)]
            || c.write_matrix(matrix, &scratch),
        );
    }
}
