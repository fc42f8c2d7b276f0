//! Weight matrices in the form that their files have, from f32 down to two bits.
//!
//! On the CPU a matrix is the file's own bytes. A GPU has a copy of them, or the same codes and scales as records.
//! Kernels unpack it as they read, so a wider compute type costs no memory.

pub(crate) mod blocks;
pub(crate) mod cpu;
mod format;
mod quantise;
pub(crate) mod record;
pub(crate) mod reference;

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;

use candle_core::{DType, Tensor};

pub use format::Format;

use crate::backend::Engine;
use crate::cpu::TASK_ELEMENTS;
use crate::cpu::lanes::with_lanes;
use crate::gpu::twin::twin;
use crate::gpu::{Argument, Launch, Source, cuda_source};
use crate::memory::Buffer;
use crate::ops::checksum::WeightSums;
use crate::{Backend, Error, Precision, Result, Simd};

const SOURCE: Source = cuda_source!("unpack.cu");

/// Whatever keeps a matrix's bytes alive, such as a mapped file.
pub type Bytes = Arc<dyn AsRef<[u8]> + Send + Sync>;

#[derive(Clone)]
enum Storage {
    Host { _codes: Bytes, scales: Arc<[f32]> },
    Device { codes: Tensor, _scales: Tensor },
}

/// Rows of weights. Clones share their memory.
#[derive(Clone)]
pub struct Matrix {
    storage: Storage,
    raw: Raw<'static>,
    pub(crate) sums: WeightSums,
}

/// Where a matrix's values are. Its twin is `Matrix` in `matrix.cuh`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Raw<'a> {
    codes: usize,
    scales: usize,
    /// The sixteen values of a 4-bit format, on a GPU.
    table: usize,
    /// The stored row that is this matrix's first.
    first: usize,
    pub(crate) rows: usize,
    pub(crate) columns: usize,
    pub(crate) row_bytes: usize,
    /// The format, as a GPU knows it.
    layout: usize,
    pub(crate) format: Format,
    owner: PhantomData<&'a Matrix>,
}

twin!(layout_is_cudas: struct Raw as Matrix in "matrix.cuh" {
    codes, scales, table, first, rows, columns, row_bytes, layout as format, format as unused, owner as unused
});

impl Argument for Raw<'_> {}

impl<'a> Raw<'a> {
    fn new(format: Format, [rows, columns]: [usize; 2], codes: usize, scales: usize) -> Self {
        let row_bytes = format.row_bytes(columns);
        Self {
            codes,
            scales,
            table: 0,
            first: 0,
            rows,
            columns,
            row_bytes,
            layout: format.layout(),
            format,
            owner: PhantomData,
        }
    }

    /// Some whole rows of a floating-point buffer.
    pub(crate) fn dense(buffer: Buffer<'a>, precision: Precision, rows: Range<usize>, columns: usize) -> Self {
        let format = Format::from(precision);
        assert!(
            rows.end * format.row_bytes(columns) <= buffer.len * buffer.element.bytes(),
            "a kernel left its buffer"
        );
        Self { first: rows.start, ..Self::new(format, [rows.len(), columns], buffer.address, 0) }
    }

    /// Which of the stored rows it has.
    pub(crate) fn stored_rows(&self) -> Range<usize> {
        self.first..self.first + self.rows
    }

    /// Where its first row starts.
    pub(crate) fn address(&self) -> usize {
        self.codes + self.first * self.row_bytes
    }

    /// The bytes of a row. For CPU kernels only, like [`Self::scale`].
    #[inline(always)]
    pub(crate) fn row(&self, row: usize) -> &'a [u8] {
        assert!(row < self.rows, "a kernel left its matrix");
        let start = self.address() + row * self.row_bytes;
        // SAFETY: the row is inside the bytes that `'a` borrows, as every constructor checks.
        unsafe { std::slice::from_raw_parts(start as *const u8, self.row_bytes) }
    }

    /// The factor on a value, in the formats that keep their scales apart.
    #[inline(always)]
    fn scale(&self, row: usize, column: usize) -> f32 {
        assert!(row < self.rows && column < self.columns && self.scales != 0, "a kernel left its matrix");
        let row = self.first + row;
        let index = match self.format {
            Format::Int8 => row,
            Format::Fp8 => row * self.columns.div_ceil(format::FP8_BLOCK) + column / format::FP8_BLOCK,
            _ => (row * self.columns + column) / format::BLOCK,
        };
        // SAFETY: `Matrix::new` checked that there is a scale for every value.
        unsafe { (self.scales as *const f32).add(index).read() }
    }
}

impl Matrix {
    /// A matrix on the host. `scales` has the factors of the formats that keep them apart: int8, NF4, FP4 and FP8.
    pub fn new(format: Format, shape @ [rows, columns]: [usize; 2], codes: Bytes, scales: Vec<f32>) -> Result<Self> {
        format.check_columns(columns)?;
        let (bytes, scales): (&[u8], Arc<[f32]>) = ((*codes).as_ref(), scales.into());
        if rows.checked_mul(format.row_bytes(columns)) != Some(bytes.len()) || scales.len() != format.scales(shape) {
            let found = format!("{} bytes and {} scales", bytes.len(), scales.len());
            return Err(Error::input(format!("{found} are not a {format} matrix of {rows} by {columns}")));
        }
        let scales_address = if scales.is_empty() { 0 } else { scales.as_ptr() as usize };
        let raw = Raw::new(format, shape, bytes.as_ptr() as usize, scales_address);
        Ok(Self { storage: Storage::Host { _codes: codes, scales }, raw, sums: WeightSums::default() })
    }

    /// The same memory as a contiguous tensor on a GPU.
    pub(crate) fn of_tensor(values: Tensor) -> Result<Self> {
        let raw = Raw::new(Precision::of(&values)?.into(), values.dims2()?.into(), Buffer::of(&values)?.address, 0);
        Ok(Self {
            storage: Storage::Device { _scales: values.clone(), codes: values },
            raw,
            sums: WeightSums::default(),
        })
    }

    /// A matrix on the host with values of about 0.02, for timing.
    pub fn random(format: Format, shape: [usize; 2]) -> Result<Self> {
        format.check_columns(shape[1])?;
        Ok(reference::random(format, shape, 0.02, &mut crate::Rng::new(shape[0] as u64))?.0)
    }

    /// How its values are stored.
    pub fn format(&self) -> Format {
        self.raw.format
    }

    /// Rows and columns.
    pub fn shape(&self) -> [usize; 2] {
        [self.raw.rows, self.raw.columns]
    }

    /// The memory that its values take.
    pub fn bytes(&self) -> usize {
        self.raw.rows * self.raw.row_bytes
            + if self.raw.scales == 0 { 0 } else { 4 * self.format().scales(self.shape()) }
    }

    /// The relative error of a value that [`Backend::unpack`] gives in `precision`.
    pub fn unpacking_error(&self, precision: Precision) -> f64 {
        if self.format() == precision.into() { 0.0 } else { precision.roundoff() }
    }

    /// Those of `rows` that it has, without a copy.
    #[must_use]
    pub fn rows(&self, rows: Range<usize>) -> Self {
        let [start, end] = [rows.start, rows.end.max(rows.start)].map(|row| row.min(self.raw.rows));
        Self { raw: Raw { first: self.raw.first + start, rows: end - start, ..self.raw }, ..self.clone() }
    }

    /// It and `next` as one matrix, if that is how a GPU has them.
    pub(crate) fn joined_to(&self, next: &Self) -> Option<Self> {
        let is_on_device = matches!(self.storage, Storage::Device { .. });
        let follows = (next.raw.codes, next.raw.first) == (self.raw.codes, self.raw.stored_rows().end);
        let raw = Raw { rows: self.raw.rows + next.raw.rows, ..self.raw };
        (is_on_device && follows).then(|| Self { raw, ..self.clone() })
    }

    /// The values as a tensor, if they are one already.
    pub fn as_tensor(&self, precision: Precision) -> Option<Tensor> {
        match &self.storage {
            Storage::Device { codes, .. } if self.format() == precision.into() => {
                codes.narrow(0, self.raw.first, self.raw.rows).ok()
            }
            _ => None,
        }
    }

    /// The codes and scales of a matrix on the host that begins with a whole block.
    fn host_parts(&self) -> Result<(&[u8], &[f32])> {
        let Raw { codes, first, rows, columns, row_bytes, format, .. } = self.raw;
        match &self.storage {
            Storage::Host { scales, .. } if format.ends_on_a_block([first, columns]) => {
                // SAFETY: the rows are inside the bytes that `self` keeps alive.
                let codes = unsafe { std::slice::from_raw_parts((codes + first * row_bytes) as _, rows * row_bytes) };
                Ok((codes, &scales[format.scales([first, columns])..][..format.scales([rows, columns])]))
            }
            _ => Err(Error::input("expected a whole matrix on the host")),
        }
    }
}

impl Backend {
    /// The memory that a matrix of `format` and `shape` takes on this device.
    pub fn placed_bytes(&self, format: Format, shape @ [rows, columns]: [usize; 2]) -> usize {
        match format.record() {
            Some(record) if self.gpu().is_some() => rows * record.row_bytes(columns),
            _ => format.bytes(shape),
        }
    }

    /// Puts `parts`, which are rows of one layer, on this device. A GPU joins neighbours, to multiply them at once.
    pub fn place(&self, parts: Vec<Matrix>) -> Result<Vec<Matrix>> {
        let Engine::Gpu(gpu) = &self.engine else { return Ok(parts) };
        let joins = |a: &Matrix, b: &Matrix| {
            (a.format(), a.raw.columns) == (b.format(), b.raw.columns) && a.format().ends_on_a_block(a.shape())
        };
        let upload = |parts: &[Matrix]| {
            let Raw { format, columns, row_bytes, .. } = parts[0].raw;
            let row_bytes = format.record().map_or(row_bytes, |record| record.row_bytes(columns));
            let rows: usize = parts.iter().map(|part| part.raw.rows).sum();
            let (dtype, width) = format.precision().map_or((DType::U8, row_bytes), |dense| (dense.dtype(), columns));
            // SAFETY: every bit pattern is valid in these types, and the copies below fill all rows.
            let codes = unsafe { Tensor::empty((rows.max(1), width), dtype, self.device()) }?;
            let (mut numbers, mut row) = (format.table().to_vec(), 0);
            for part in parts {
                let (bytes, scales) = part.host_parts()?;
                let target = codes.narrow(0, row, part.raw.rows)?;
                if let Some(record) = format.record() {
                    gpu.copy_from_host(&record.pack(Simd::detect(), &part.raw), Buffer::of(&target)?)?;
                } else {
                    gpu.copy_from_host(bytes, Buffer::of(&target)?)?;
                    numbers.extend(scales);
                }
                row += part.raw.rows;
            }
            let numbers = Tensor::new(numbers, self.device())?;
            let (address, table) = (Buffer::of(&codes)?.address, Buffer::of(&numbers)?.address);
            let scales = if format.is_repacked() { 0 } else { table + size_of_val(&format.table()) };
            let raw = Raw { table, row_bytes, ..Raw::new(format, [rows, columns], address, scales) };
            Ok(Matrix { storage: Storage::Device { codes, _scales: numbers }, raw, sums: WeightSums::default() })
        };
        parts.chunk_by(joins).map(upload).collect()
    }

    /// As [`Self::place`], but gives each part on its own. Those that a GPU has joined still follow each other.
    pub fn place_each(&self, parts: Vec<Matrix>) -> Result<Vec<Matrix>> {
        let mut heights = parts.iter().map(|part| part.raw.rows).collect::<Vec<_>>().into_iter();
        let mut placed = Vec::new();
        for joined in self.place(parts)? {
            let mut first = 0;
            while first < joined.raw.rows
                && let Some(height) = heights.next()
            {
                placed.push(joined.rows(first..first + height));
                first += height;
            }
        }
        Ok(placed)
    }

    pub(crate) fn raw<'a>(&self, matrix: &'a Matrix) -> Result<Raw<'a>> {
        match (&matrix.storage, &self.engine) {
            (Storage::Host { .. }, Engine::Cpu(_)) => Ok(matrix.raw),
            (Storage::Device { codes, .. }, _) if codes.device().same_device(self.device()) => Ok(matrix.raw),
            _ => Err(Error::input("a weight matrix was not placed on this runtime's device")),
        }
    }

    /// The values of `matrix`, or of the rows that the u32 `chosen` names. An index past the end gives the last row.
    pub fn unpack(&self, matrix: &Matrix, chosen: Option<&Tensor>, precision: Precision) -> Result<Tensor> {
        let raw @ Raw { rows, columns, .. } = self.raw(matrix)?;
        let count = chosen.map_or(rows, Tensor::elem_count);
        if rows == 0 && count > 0 {
            return Err(Error::input("cannot take rows of an empty matrix"));
        }
        let chosen = chosen.map_or(Ok(Buffer::ABSENT), |chosen| self.indices(chosen, count))?;
        let output = self.output((count, columns), precision)?;
        let result = Buffer::of(&output)?;
        match &self.engine {
            Engine::Cpu(simd) => {
                let grain = TASK_ELEMENTS.div_ceil(columns);
                self.team.run(count.div_ceil(grain), &|task| {
                    let mut values = Vec::new();
                    for index in task * grain..count.min((task + 1) * grain) {
                        let row = if chosen.is_present() { chosen.index(index).min(rows - 1) } else { index };
                        with_lanes!(simd, V => {
                            cpu::unpack_rows::<V>(&raw, row..row + 1, 0..columns, &mut values);
                            result.write(index * columns, &cpu::flat(&values)[..columns]);
                        });
                    }
                });
            }
            Engine::Gpu(gpu) => {
                let layout = if raw.format.is_repacked() { raw.layout } else { 0 };
                let launch = Launch::new(&SOURCE, "unpack_rows").constant("FORMAT", layout);
                gpu.launch(&launch.threads_for(count * columns.div_ceil(8)), &[&raw, &chosen, &result, &count])?;
            }
        }
        Ok(output)
    }
}
