//! A second stream, for another library's work that runs beside our kernels.

use std::ffi::c_void;
use std::sync::Arc;

use candle_core::cuda::cudarc::driver::{CudaEvent, CudaStream, sys};

use super::driver::driver_error;
use crate::Result;

/// A point in the device's own stream.
pub struct Mark(CudaEvent);

/// A stream that the device's own never waits for. Its user must see it idle before touching what it wrote.
pub struct SideStream {
    main: Arc<CudaStream>,
    side: Arc<CudaStream>,
}

impl SideStream {
    pub(super) fn beside(main: &Arc<CudaStream>) -> Result<Self> {
        // Ahead of our kernels, which would otherwise keep every multiprocessor to themselves.
        Ok(Self { main: main.clone(), side: main.context().new_stream_with_priority(-1).map_err(driver_error)? })
    }

    /// Makes its device the current one of this thread.
    pub fn bind_to_thread(&self) -> Result<()> {
        self.side.context().bind_to_thread().map_err(driver_error)
    }

    /// The `cudaStream_t`.
    pub fn handle(&self) -> *mut c_void {
        self.side.cu_stream().cast()
    }

    /// The point after all that has been launched on the device's own stream.
    pub fn mark(&self) -> Result<Mark> {
        self.main.record_event(None).map(Mark).map_err(driver_error)
    }

    /// Holds later work on this stream back until the device's own has passed `mark`.
    pub fn wait_for(&self, mark: &Mark) -> Result<()> {
        self.side.wait(&mark.0).map_err(driver_error)
    }

    /// Whether all its work has ended. It does not wait.
    pub fn is_idle(&self) -> Result<bool> {
        self.bind_to_thread()?;
        // SAFETY: the stream is alive.
        match unsafe { sys::cuStreamQuery(self.side.cu_stream()) } {
            sys::CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            code => code.result().map(|()| true).map_err(driver_error),
        }
    }
}
