//! Addresses of tensors, laid out so that they can be passed to a CUDA kernel as they are.
//!
//! The accessors are for CPU kernels only. They check bounds and write through raw pointers, so no Rust reference to an
//! output ever exists. Parallel tasks must write to different elements.

use std::borrow::Cow;
use std::marker::PhantomData;

use candle_core::{CpuStorage, DType, Storage, Tensor};
use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::gpu::twin::twin;
use crate::{Error, Precision, Result};

/// An element type. `common.cuh` has the same names and numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(i64)]
pub(crate) enum Element {
    F32,
    BF16,
    F16,
    U8,
    U32,
}

twin!(element_numbers_are_cudas: enum Element in "gpu/common.cuh" {
    F32 as F32, BF16 as BF16, F16 as F16, U8 as U8, U32 as U32
});

impl Element {
    pub(crate) fn bytes(self) -> usize {
        match self {
            Self::F32 | Self::U32 => 4,
            Self::BF16 | Self::F16 => 2,
            Self::U8 => 1,
        }
    }
}

impl From<Precision> for Element {
    fn from(precision: Precision) -> Self {
        match precision {
            Precision::F32 => Self::F32,
            Precision::Bf16 => Self::BF16,
            Precision::F16 => Self::F16,
        }
    }
}

/// A run of elements. Its twin is `Buffer` in `common.cuh`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct Buffer<'a> {
    pub(crate) address: usize,
    pub(crate) len: usize,
    pub(crate) element: Element,
    tensor: PhantomData<&'a Tensor>,
}

twin!(buffer_layout_is_cudas: struct Buffer as Buffer in "gpu/common.cuh" {
    address as data, len, element, tensor as unused
});

impl<'a> Buffer<'a> {
    /// An optional operand that was left out.
    pub(crate) const ABSENT: Self = Self { address: 0, len: 0, element: Element::F32, tensor: PhantomData };

    pub(crate) fn of(tensor: &'a Tensor) -> Result<Self> {
        if !tensor.is_contiguous() {
            return Err(Error::input(format!("expected a contiguous tensor, not strides {:?}", tensor.stride())));
        }
        Self::spanning(tensor, tensor.elem_count())
    }

    /// Kernels may write to it, as to a tensor.
    #[cfg(target_arch = "x86_64")]
    pub(crate) fn of_slice(values: &'a mut [f32]) -> Self {
        Self { address: values.as_mut_ptr() as usize, len: values.len(), element: Element::F32, tensor: PhantomData }
    }

    fn spanning(tensor: &'a Tensor, len: usize) -> Result<Self> {
        let unsupported = || Error::input(format!("kernels take no {} tensors", tensor.dtype().as_str()));
        let element = match tensor.dtype() {
            DType::F32 => Element::F32,
            DType::BF16 => Element::BF16,
            DType::F16 => Element::F16,
            DType::U8 => Element::U8,
            DType::U32 => Element::U32,
            _ => return Err(unsupported()),
        };
        let (storage, layout) = tensor.storage_and_layout();
        let base = match &*storage {
            Storage::Cpu(CpuStorage::F32(values)) => values.as_ptr() as usize,
            Storage::Cpu(CpuStorage::BF16(values)) => values.as_ptr() as usize,
            Storage::Cpu(CpuStorage::F16(values)) => values.as_ptr() as usize,
            Storage::Cpu(CpuStorage::U8(values)) => values.as_ptr() as usize,
            Storage::Cpu(CpuStorage::U32(values)) => values.as_ptr() as usize,
            Storage::Cuda(storage) => crate::gpu::address(storage).ok_or_else(unsupported)?,
            _ => return Err(unsupported()),
        };
        Ok(Self { address: base + layout.start_offset() * element.bytes(), len, element, tensor: PhantomData })
    }

    pub(crate) fn is_present(&self) -> bool {
        self.address != 0
    }

    /// Its `len` elements from `start` on.
    pub(crate) fn part(self, start: usize, len: usize) -> Self {
        assert!(start + len <= self.len, "a kernel left its buffer");
        Self { address: self.address + start * self.element.bytes(), len, ..self }
    }

    /// Whether a GPU thread can move `lanes` elements at once.
    pub(crate) fn allows_lanes(&self, lanes: usize) -> bool {
        self.address.is_multiple_of((lanes * self.element.bytes()).min(16))
    }

    /// The first of `len` elements from `start` on, which are as wide as `T`.
    #[inline(always)]
    pub(crate) fn pointer<T>(&self, start: usize, len: usize) -> *mut T {
        assert!(start + len <= self.len && size_of::<T>() == self.element.bytes(), "a kernel left its buffer");
        (self.address + start * size_of::<T>()) as *mut T
    }

    /// Widens the elements from `start` on into `values`.
    #[inline(always)]
    pub(crate) fn read(&self, start: usize, values: &mut [f32]) {
        let len = values.len();
        // SAFETY: `pointer` checks the range and the width, and the tensor outlives this buffer.
        unsafe {
            match self.element {
                Element::F32 => values.as_mut_ptr().copy_from_nonoverlapping(self.pointer(start, len), len),
                Element::F16 => {
                    std::slice::from_raw_parts(self.pointer::<f16>(start, len), len).convert_to_f32_slice(values);
                }
                Element::BF16 => {
                    widen(self.pointer(start, len), values, |bits: u16| f32::from_bits(u32::from(bits) << 16))
                }
                Element::U8 => widen(self.pointer(start, len), values, |byte: u8| f32::from(byte)),
                Element::U32 => widen(self.pointer(start, len), values, |number: u32| number as f32),
            }
        }
    }

    /// Rounds `values` into the elements from `start` on.
    #[inline(always)]
    pub(crate) fn write(&self, start: usize, values: &[f32]) {
        let len = values.len();
        // SAFETY: as in `read`.
        unsafe {
            match self.element {
                Element::F16 => {
                    std::slice::from_raw_parts_mut(self.pointer::<f16>(start, len), len).convert_from_f32_slice(values);
                }
                Element::BF16 => {
                    let target = self.pointer::<u16>(start, len);
                    for (index, value) in values.iter().enumerate() {
                        target.add(index).write(round_to_bf16(*value));
                    }
                }
                _ => self.pointer::<f32>(start, len).copy_from_nonoverlapping(values.as_ptr(), len),
            }
        }
    }

    /// `N` elements of an f32 buffer, which can stay in registers.
    #[inline(always)]
    pub(crate) fn read_f32<const N: usize>(&self, start: usize) -> [f32; N] {
        // SAFETY: as in `read`.
        unsafe { self.pointer::<f32>(start, N).cast::<[f32; N]>().read() }
    }

    #[inline(always)]
    pub(crate) fn write_f32<const N: usize>(&self, start: usize, values: [f32; N]) {
        // SAFETY: as in `read`.
        unsafe { self.pointer::<f32>(start, N).cast::<[f32; N]>().write(values) }
    }

    #[inline(always)]
    pub(crate) fn get(&self, index: usize) -> f32 {
        let mut value = [0.0];
        self.read(index, &mut value);
        value[0]
    }

    /// `len` elements from `start` on, widened.
    #[inline(always)]
    pub(crate) fn values(&self, start: usize, len: usize) -> Vec<f32> {
        let mut values = vec![0.0; len];
        self.read(start, &mut values);
        values
    }

    /// The same without a copy, if they are f32. For an input, which no task writes.
    #[inline(always)]
    pub(crate) fn widened(&self, start: usize, len: usize) -> Cow<'a, [f32]> {
        if self.element != Element::F32 || len == 0 {
            return Cow::Owned(self.values(start, len));
        }
        // SAFETY: as in `read`.
        Cow::Borrowed(unsafe { std::slice::from_raw_parts(self.pointer(start, len), len) })
    }

    /// Element `index` of a u32 buffer.
    #[inline(always)]
    pub(crate) fn index(&self, index: usize) -> usize {
        // SAFETY: as in `read`.
        unsafe { self.pointer::<u32>(index, 1).read() as usize }
    }

    /// All elements, or `default` repeated `len` times if the operand was left out.
    pub(crate) fn to_vec_or(self, default: f32, len: usize) -> Vec<f32> {
        let mut values = vec![default; len];
        if self.is_present() {
            self.read(0, &mut values);
        }
        values
    }
}

/// # Safety
/// `source` must be readable for `values.len()` elements.
#[inline(always)]
unsafe fn widen<T>(source: *const T, values: &mut [f32], convert: impl Fn(T) -> f32) {
    for (index, value) in values.iter_mut().enumerate() {
        // SAFETY: the caller's promise.
        *value = convert(unsafe { source.add(index).read() });
    }
}

/// Round to nearest even, without a branch so that it vectorises.
#[inline(always)]
pub(crate) fn round_to_bf16(value: f32) -> u16 {
    let bits = value.to_bits();
    let rounded = bits.wrapping_add(0x7fff + ((bits >> 16) & 1)) >> 16;
    (if value.is_nan() { 0x7fc0 } else { rounded }) as u16
}

/// Matrices in a batch with two axes: `[outer, inner, rows, columns]`. Its twin is `View` in `common.cuh`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct View<'a> {
    pub(crate) buffer: Buffer<'a>,
    pub(crate) dims: [usize; 4],
    pub(crate) strides: [usize; 4],
}

twin!(view_layout_is_cudas: struct View as View in "gpu/common.cuh" { buffer, dims, strides });

impl<'a> View<'a> {
    pub(crate) fn of(tensor: &'a Tensor) -> Result<Self> {
        Precision::of(tensor)?;
        let Some(missing) = 4usize.checked_sub(tensor.rank()) else {
            return Err(Error::input(format!("expected at most four dimensions, not {:?}", tensor.dims())));
        };
        let (mut dims, mut strides) = ([1; 4], [0; 4]);
        dims[missing..].copy_from_slice(tensor.dims());
        strides[missing..].copy_from_slice(tensor.stride());
        let span = match tensor.elem_count() {
            0 => 0,
            _ => 1 + dims.iter().zip(&strides).map(|(dim, stride)| (dim - 1) * stride).sum::<usize>(),
        };
        Ok(Self { buffer: Buffer::spanning(tensor, span)?, dims, strides })
    }

    pub(crate) fn matrices(&self) -> usize {
        self.dims[0] * self.dims[1]
    }

    #[inline(always)]
    pub(crate) fn offset(&self, matrix: usize, row: usize, column: usize) -> usize {
        let [outer, inner, rows, columns] = self.strides;
        matrix / self.dims[1] * outer + matrix % self.dims[1] * inner + row * rows + column * columns
    }

    #[inline(always)]
    pub(crate) fn get(&self, matrix: usize, row: usize, column: usize) -> f32 {
        self.buffer.get(self.offset(matrix, row, column))
    }

    /// Whether the elements of a column, and not those of a row, are next to each other.
    pub(crate) fn is_transposed(&self) -> bool {
        self.dims[3] > 1 && self.strides[3] != 1
    }

    pub(crate) fn transposed(mut self) -> Self {
        self.dims.swap(2, 3);
        self.strides.swap(2, 3);
        self
    }

    /// The same memory, with rows and columns swapped if that makes each row contiguous.
    pub(crate) fn as_stored(&self) -> Self {
        let mut stored = if self.is_transposed() { self.transposed() } else { *self };
        if stored.dims[2] == 1 {
            stored.strides[2] = stored.dims[3];
        }
        stored
    }

    /// Whether a BLAS can take it: one of rows and columns is contiguous, and they do not overlap.
    pub(crate) fn is_blas_layout(&self) -> bool {
        let stored = self.as_stored();
        !stored.is_transposed() && stored.strides[2] >= stored.dims[3]
    }

    /// One matrix with contiguous rows, widened and packed.
    #[inline(always)]
    pub(crate) fn read_matrix(&self, matrix: usize) -> Vec<f32> {
        let mut values = vec![0.0; self.dims[2] * self.dims[3]];
        for (row, values) in values.chunks_mut(self.dims[3].max(1)).enumerate() {
            self.buffer.read(self.offset(matrix, row, 0), values);
        }
        values
    }

    /// The reverse of [`Self::read_matrix`].
    #[inline(always)]
    pub(crate) fn write_matrix(&self, matrix: usize, values: &[f32]) {
        for (row, values) in values.chunks(self.dims[3].max(1)).enumerate() {
            self.buffer.write(self.offset(matrix, row, 0), values);
        }
    }
}
