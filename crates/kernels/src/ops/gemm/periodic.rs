//! Fills and compares strided matrices with a small table that repeats over them.

use candle_core::Tensor;

use super::SOURCE;
use crate::backend::Engine;
use crate::cpu::math::max_of;
use crate::gpu::twin::twin;
use crate::gpu::{Argument, Launch};
use crate::memory::{Buffer, View};
use crate::rng::draw;
use crate::{Backend, Error, Precision, Result};

/// Element `(row, column)` of matrix `i` is `table[(row + i * shifts[0]) % rows][(column + i * shifts[1]) % columns]`.
/// Its twin is in the CUDA source.
#[derive(Clone, Copy)]
#[repr(C)]
struct Periodic<'a> {
    table: Buffer<'a>,
    periods: [usize; 2],
    strides: [usize; 2],
    shifts: [usize; 2],
}

twin!(layout_is_cudas: struct Periodic as Periodic in "checkers.cu" { table, periods, strides, shifts });

impl Argument for Periodic<'_> {}

impl Periodic<'_> {
    /// The table's values for one row of `target`.
    fn row(&self, matrix: usize, row: usize, columns: usize) -> impl Iterator<Item = f32> {
        let start = (row + matrix * self.shifts[0]) % self.periods[0] * self.strides[0];
        let period: Vec<f32> =
            (0..self.periods[1]).map(|column| self.table.get(start + column * self.strides[1])).collect();
        period.into_iter().cycle().skip(matrix * self.shifts[1] % self.periods[1]).take(columns)
    }
}

impl Backend {
    /// `target` in the order it is stored, and `table` turned to match.
    fn periodic<'a>(
        &self,
        target: &'a Tensor,
        table: &'a Tensor,
        shifts: [usize; 2],
    ) -> Result<(View<'a>, Periodic<'a>)> {
        let (view, len) = (self.view(target)?, table.elem_count());
        let columns = table.dim(candle_core::D::Minus1)?;
        if len == 0 || !view.is_blas_layout() {
            return Err(Error::input("a repeating table needs values, and a target with contiguous rows or columns"));
        }
        let mut periodic = Periodic {
            table: self.buffer(table, len)?,
            periods: [len / columns, columns],
            strides: [columns, 1],
            shifts,
        };
        if view.is_transposed() {
            [&mut periodic.periods, &mut periodic.strides, &mut periodic.shifts]
                .into_iter()
                .for_each(|pair| pair.swap(0, 1));
        }
        Ok((view.as_stored(), periodic))
    }

    pub(super) fn fill_periodic(&self, target: &Tensor, table: &Tensor, shifts: [usize; 2]) -> Result<()> {
        if target.elem_count() == 0 {
            return Ok(());
        }
        let (view, periodic) = self.periodic(target, table, shifts)?;
        let [_, _, rows, columns] = view.dims;
        match &self.engine {
            Engine::Cpu(simd) => {
                simd.map_rows(view.matrices() * rows, columns, |lines| {
                    for (matrix, row) in lines.map(|line| (line / rows, line % rows)) {
                        view.buffer.write(
                            view.offset(matrix, row, 0),
                            &periodic.row(matrix, row, columns).collect::<Vec<_>>(),
                        );
                    }
                });
                Ok(())
            }
            Engine::Gpu(gpu) => gpu
                .launch(&Launch::new(&SOURCE, "fill_periodic").warps_for(view.matrices() * rows), &[&view, &periodic]),
        }
    }

    /// The largest `|got - expected| / tolerance`. It is infinite if only one of the two is NaN.
    pub(super) fn compare_periodic(
        &self,
        got: &Tensor,
        expected: &Tensor,
        tolerance: &Tensor,
        shifts: [usize; 2],
    ) -> Result<f32> {
        let ((view, expected), (_, tolerance)) =
            (self.periodic(got, expected, shifts)?, self.periodic(got, tolerance, shifts)?);
        let [_, _, rows, columns] = view.dims;
        let shares = match &self.engine {
            Engine::Cpu(simd) => simd.map_rows(view.matrices() * rows, columns, |lines| {
                let (mut values, mut worst) = (vec![0.0; columns], 0f32);
                for (matrix, row) in lines.map(|line| (line / rows, line % rows)) {
                    view.buffer.read(view.offset(matrix, row, 0), &mut values);
                    let wanted = expected.row(matrix, row, columns).zip(tolerance.row(matrix, row, columns));
                    for (got, (expected, tolerance)) in values.iter().zip(wanted) {
                        let mismatch = if got.is_nan() == expected.is_nan() { 0.0 } else { f32::INFINITY };
                        worst = worst.max(mismatch).max((got - expected).abs() / tolerance);
                    }
                }
                worst
            }),
            Engine::Gpu(gpu) => {
                let worst = self.upload(vec![0.0], 1, Precision::F32)?;
                let launch = Launch::new(&SOURCE, "compare_periodic").warps_for(view.matrices() * rows);
                gpu.launch(&launch, &[&view, &expected, &tolerance, &Buffer::of(&worst)?])?;
                self.download(&worst)?
            }
        };
        Ok(shares.into_iter().fold(0.0, f32::max))
    }

    /// Overwrites the strided `target` with the rows of the contiguous `values`, starting over when they run out.
    pub fn overwrite(&self, target: &Tensor, values: &Tensor) -> Result<()> {
        self.fill_periodic(target, values, [self.view(target)?.dims[2], 0])
    }

    /// Fills a contiguous tensor with NaN.
    pub(crate) fn poison(&self, target: &Tensor) -> Result<()> {
        let rows = if target.rank() > 1 { target.flatten_to(target.rank() - 2)? } else { target.clone() };
        self.overwrite(&rows, &self.upload(vec![f32::NAN], 1, Precision::F32)?)
    }

    /// Multiplies the strided `target` by `factor` in place. This is how faults are injected.
    pub fn scale(&self, target: &Tensor, factor: f32) -> Result<()> {
        self.scale_view(self.view(target)?.as_stored(), factor)
    }

    /// Changes one value of `target` by four times the largest in its row. This is how that fault is injected.
    pub fn flip(&self, target: &Tensor, seed: u64) -> Result<()> {
        let view = self.view(target)?;
        let [_, _, rows, columns] = view.dims;
        let index = (draw(seed, 0) % target.elem_count().max(1) as u64) as usize;
        let start = view.offset(index / columns / rows, index / columns % rows, 0);
        let row = view.buffer.part(start, columns);
        let column = index % columns;
        match &self.engine {
            Engine::Cpu(_) => {
                let largest = max_of(&row.values(0, columns), f32::abs);
                row.write(column, &[row.get(column) + 4.0 * largest]);
                Ok(())
            }
            Engine::Gpu(gpu) => gpu.launch(&Launch::new(&SOURCE, "flip").grid(1, 32), &[&row, &column]),
        }
    }

    /// Makes a kernel write far outside `target`, which ends the GPU's context. This is how that fault is injected.
    pub fn write_out_of_bounds(&self, target: &Tensor) -> Result<()> {
        if self.gpu().is_none() {
            return Err(Error::input("an out-of-bounds access can be injected on a GPU only"));
        }
        let mut view = self.view(target)?.as_stored();
        view.buffer.address += 1 << 40;
        self.scale_view(view, 0.0)
    }

    fn scale_view(&self, view: View, factor: f32) -> Result<()> {
        match &self.engine {
            Engine::Cpu(_) => {
                for matrix in 0..view.matrices() {
                    view.write_matrix(
                        matrix,
                        &view.read_matrix(matrix).iter().map(|value| value * factor).collect::<Vec<_>>(),
                    );
                }
                Ok(())
            }
            Engine::Gpu(gpu) => {
                gpu.launch(&Launch::new(&SOURCE, "scale").warps_for(view.matrices() * view.dims[2]), &[&view, &factor])
            }
        }
    }
}
