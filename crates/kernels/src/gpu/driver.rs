//! Questions to the CUDA driver that need no context.

use candle_core::CudaStorage;
use candle_core::cuda::CudaStorageSlice;
use candle_core::cuda::cudarc::driver::sys::CUdevice_attribute as Attribute;
use candle_core::cuda::cudarc::driver::{CudaSlice, DevicePtr, DriverError, result, sys};

use super::{GpuInfo, Survey};
use crate::{Error, Result, RouteFailure};

pub(super) fn driver_error(error: DriverError) -> Error {
    let meaning = error.error_string().map(|text| text.to_string_lossy().into_owned()).unwrap_or_default();
    RouteFailure::error(format!("{:?} ({meaning})", error.0))
}

/// Asks the driver what GPUs there are. It applies `CUDA_VISIBLE_DEVICES`, which may hold UUIDs.
pub fn survey() -> Result<Survey> {
    result::init().map_err(|error| driver_error(error).within("the CUDA driver did not start"))?;
    let mut driver_version = 0;
    // SAFETY: the pointer is to a live integer.
    unsafe { sys::cuDriverGetVersion(&raw mut driver_version) }.result().map_err(driver_error)?;
    let count = result::device::get_count().map_err(driver_error)?;
    let gpus = (0..count).map(describe).collect::<Result<_>>()?;
    Ok(Survey { gpus, driver_version, toolkit_version: sys::CUDA_VERSION as i32 })
}

pub(super) fn describe(ordinal: i32) -> Result<GpuInfo> {
    let device = result::device::get(ordinal).map_err(driver_error)?;
    // SAFETY: `device` came from the driver.
    let attribute = |attribute| unsafe { result::device::get_attribute(device, attribute) }.map_err(driver_error);
    Ok(GpuInfo {
        name: result::device::get_name(device).map_err(driver_error)?,
        capability: 10 * attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
            + attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
        // SAFETY: as above.
        memory: unsafe { result::device::total_mem(device) }.map_err(driver_error)?,
        multiprocessors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
        exclusive: attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_MODE)? != 0,
    })
}

/// Where a tensor's allocation starts, for the types that kernels take.
pub(crate) fn address(storage: &CudaStorage) -> Option<usize> {
    fn start<T>(slice: &CudaSlice<T>) -> Option<usize> {
        Some(slice.device_ptr(slice.stream()).0 as usize)
    }
    match &storage.slice {
        CudaStorageSlice::F32(slice) => start(slice),
        CudaStorageSlice::BF16(slice) => start(slice),
        CudaStorageSlice::F16(slice) => start(slice),
        CudaStorageSlice::U8(slice) => start(slice),
        CudaStorageSlice::U32(slice) => start(slice),
        _ => None,
    }
}
