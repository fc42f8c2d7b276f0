//! What the CUDA driver says about grids, free memory and the stream-ordered pool that candle allocates from.

use candle_core::CudaDevice;
use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::result::{device, mem_pool};
use candle_core::cuda::cudarc::driver::sys::{CUdevice_attribute, CUmemPool_attribute, CUmemoryPool};

use super::host_memory;
use crate::Result;

pub(super) fn grid_slots(gpu: &CudaDevice) -> Result<u64> {
    let stream = gpu.cuda_stream();
    let y = stream.context().attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y).w()?;
    let z = stream.context().attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z).w()?;
    Ok(y.min(z).unsigned_abs().into())
}

/// The driver counts all that the pool has reserved as used, though the next allocation may take what lies idle.
pub(super) fn free_bytes(gpu: &CudaDevice) -> Result<u64> {
    let stream = gpu.cuda_stream();
    stream.synchronize().w()?;
    // A GPU that shares the host's memory, as a DGX Spark's does, has the driver count the page cache as used too.
    let is_integrated = stream.context().attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED).w()? != 0;
    let free = if is_integrated { host_memory::free_bytes() } else { stream.context().mem_get_info().w()?.0 as u64 };
    let Some(pool) = Pool::of(gpu)? else { return Ok(free) };
    let reserved = pool.bytes(CUmemPool_attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)?;
    Ok(free + reserved.saturating_sub(pool.bytes(CUmemPool_attribute::CU_MEMPOOL_ATTR_USED_MEM_CURRENT)?))
}

/// The most memory that `work` held at once. `None`, without running it, on a device that has no pool.
pub(super) fn peak_bytes(gpu: &CudaDevice, work: impl FnOnce() -> Result<()>) -> Result<Option<u64>> {
    let Some(pool) = Pool::of(gpu)? else { return Ok(None) };
    gpu.cuda_stream().synchronize().w()?;
    let before = pool.bytes(CUmemPool_attribute::CU_MEMPOOL_ATTR_USED_MEM_CURRENT)?;
    pool.reset_high_water_mark()?;
    work()?;
    gpu.cuda_stream().synchronize().w()?;
    Ok(Some(pool.bytes(CUmemPool_attribute::CU_MEMPOOL_ATTR_USED_MEM_HIGH)?.saturating_sub(before)))
}

struct Pool(CUmemoryPool);

impl Pool {
    fn of(gpu: &CudaDevice) -> Result<Option<Self>> {
        let stream = gpu.cuda_stream();
        let context = stream.context();
        if !context.has_async_alloc() {
            return Ok(None);
        }
        context.bind_to_thread().w()?;
        // SAFETY: the device handle belongs to a live context.
        Ok(Some(Self(unsafe { device::get_mem_pool(context.cu_device()) }.w()?)))
    }

    /// Reads one of the `*_MEM_*` counters.
    fn bytes(&self, counter: CUmemPool_attribute) -> Result<u64> {
        let mut bytes = 0_u64;
        // SAFETY: the pool is the device's current one, and no attribute is wider than 64 bits.
        unsafe { mem_pool::get_attribute(self.0, counter, (&raw mut bytes).cast()) }.w()?;
        Ok(bytes)
    }

    fn reset_high_water_mark(&self) -> Result<()> {
        let (mark, mut zero) = (CUmemPool_attribute::CU_MEMPOOL_ATTR_USED_MEM_HIGH, 0_u64);
        // SAFETY: the pool is the device's current one, and this attribute is a 64-bit integer.
        Ok(unsafe { mem_pool::set_attribute(self.0, mark, (&raw mut zero).cast()) }.w()?)
    }
}
