//! Large copies to the device, through page-locked memory.
//!
//! The driver stages pageable memory on one thread, which also takes every page fault of a mapped file.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};

use candle_core::cuda::cudarc::driver::{CudaEvent, CudaStream, DriverError, PinnedHostSlice, sys};
use rayon::prelude::*;

const CHUNK_BYTES: usize = 2 << 20;
/// More would only wait for the bus.
const MAX_THREADS: usize = 8;

struct Stage {
    bytes: PinnedHostSlice<u8>,
    /// The end of its last copy. cudarc keeps no such event on a device that has one stream.
    copied: CudaEvent,
}

impl Stage {
    fn new(stream: &CudaStream) -> Result<Self, DriverError> {
        let context = stream.context();
        // SAFETY: only bytes that have been written are copied.
        let bytes = unsafe { context.alloc_pinned_with_flags(CHUNK_BYTES, 0) }?;
        Ok(Self { bytes, copied: context.new_event(None)? })
    }
}

/// The stages that no thread is filling, in the order in which their copies end.
#[derive(Default)]
pub(super) struct Staging(Mutex<VecDeque<Stage>>);

impl Staging {
    /// Has read `source` when it returns. Later work on `stream` finds it at `target`.
    ///
    /// # Safety
    /// `target` must have room for it.
    pub(super) unsafe fn copy(&self, source: &[u8], target: usize, stream: &CudaStream) -> Result<(), DriverError> {
        let chunks = source.par_chunks(CHUNK_BYTES).enumerate();
        let per_thread = chunks.len().div_ceil(MAX_THREADS).max(1);
        chunks.with_min_len(per_thread).try_for_each(|(index, chunk)| {
            // SAFETY: the caller's promise.
            unsafe { self.copy_chunk(chunk, target + index * CHUNK_BYTES, stream) }
        })
    }

    unsafe fn copy_chunk(&self, chunk: &[u8], target: usize, stream: &CudaStream) -> Result<(), DriverError> {
        stream.context().bind_to_thread()?;
        let idle = self.idle().pop_front();
        let mut stage = idle.map_or_else(|| Stage::new(stream), Ok)?;
        stage.copied.synchronize()?;
        let staged = &mut stage.bytes.as_mut_slice()?[..chunk.len()];
        staged.copy_from_slice(chunk);
        // SAFETY: the caller's promise, and the stage is not written again until this copy has ended.
        unsafe { sys::cuMemcpyHtoDAsync_v2(target as _, staged.as_ptr().cast(), chunk.len(), stream.cu_stream()) }
            .result()?;
        stage.copied.record(stream)?;
        self.idle().push_back(stage);
        Ok(())
    }

    fn idle(&self) -> MutexGuard<'_, VecDeque<Stage>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
