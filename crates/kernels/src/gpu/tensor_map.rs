//! How Hopper's copy engine finds the tiles of a matrix.

use candle_core::cuda::cudarc::driver::sys;

use super::driver::driver_error;
use super::{Argument, Gpu};
use crate::Result;

/// A matrix of 16-bit values, read in boxes of 64 columns with the 128-byte swizzle. Values outside it read as zero.
#[repr(transparent)]
pub(crate) struct TensorMap(sys::CUtensorMap);

// As `pipeline.cuh` states.
const _: () = assert!(size_of::<TensorMap>() == 128);

impl Argument for TensorMap {}

impl Gpu {
    /// Rows are `pitch` values apart.
    pub(crate) fn tensor_map(
        &self,
        address: usize,
        [rows, columns]: [usize; 2],
        pitch: usize,
        box_rows: u32,
    ) -> Result<TensorMap> {
        self.bind_to_thread()?;
        let (mut map, sizes) = (sys::CUtensorMap { opaque: [0; 16] }, [columns as u64, rows as u64]);
        // SAFETY: each array has an entry for both dimensions, except the strides, which leave out the first.
        let status = unsafe {
            sys::cuTensorMapEncodeTiled(
                &raw mut map,
                sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT16,
                2,
                address as *mut _,
                sizes.as_ptr(),
                [2 * pitch as u64].as_ptr(),
                [64, box_rows].as_ptr(),
                [1; 2].as_ptr(),
                sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
                sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        };
        status.result().map(|()| TensorMap(map)).map_err(driver_error)
    }
}
