//! How Hopper's copy engine finds the tiles of a tensor.

use candle_core::cuda::cudarc::driver::sys;

use super::driver::driver_error;
use super::{Argument, Gpu};
use crate::Result;

/// A tensor of 16-bit values, moved in boxes. Values outside it read as zero.
///
/// Boxes of 16, 32 or 64 columns have the swizzle of that width.
#[repr(transparent)]
pub(crate) struct TensorMap(sys::CUtensorMap);

// As `pipeline.cuh` states.
const _: () = assert!(size_of::<TensorMap>() == 128);

impl Argument for TensorMap {}

impl Gpu {
    /// A matrix whose rows are `pitch` values apart.
    pub(crate) fn tensor_map(
        &self,
        address: usize,
        dims: [usize; 2],
        pitch: usize,
        box_rows: u32,
    ) -> Result<TensorMap> {
        self.strided_tensor_map(address, dims, [pitch, 1], [box_rows as usize, 64])
    }

    /// A contiguous tensor.
    pub(crate) fn tiled_tensor_map<const N: usize>(
        &self,
        address: usize,
        dims: [usize; N],
        box_dims: [usize; N],
    ) -> Result<TensorMap> {
        let strides = std::array::from_fn(|axis| dims[axis + 1..].iter().product());
        self.strided_tensor_map(address, dims, strides, box_dims)
    }

    fn strided_tensor_map<const N: usize>(
        &self,
        address: usize,
        dims: [usize; N],
        strides: [usize; N],
        box_dims: [usize; N],
    ) -> Result<TensorMap> {
        // The driver lists the axes from the innermost.
        let reversed = |values: [usize; N]| std::array::from_fn::<_, N, _>(|axis| values[N - 1 - axis]);
        let sizes = reversed(dims).map(|size| size as u64);
        let byte_strides = reversed(strides).map(|stride| 2 * stride as u64);
        let box_sizes = reversed(box_dims).map(|size| size as u32);
        let swizzle = match box_sizes[0] {
            16 => sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_32B,
            32 => sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_64B,
            64 => sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
            _ => sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_NONE,
        };
        let mut map = sys::CUtensorMap { opaque: [0; 16] };
        self.bind_to_thread()?;
        // SAFETY: each array has an entry for every axis, except the strides, which leave out the innermost.
        let status = unsafe {
            sys::cuTensorMapEncodeTiled(
                &raw mut map,
                sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT16,
                N as u32,
                address as *mut _,
                sizes.as_ptr(),
                byte_strides[1..].as_ptr(),
                box_sizes.as_ptr(),
                [1; N].as_ptr(),
                sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                swizzle,
                sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        };
        status.result().map(|()| TensorMap(map)).map_err(driver_error)
    }
}
