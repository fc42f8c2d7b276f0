//! Records launches once, to replay them with one call.
//!
//! The recording thread's launches go to a stream of their own. So allocations, which stay on the device's stream, are
//! no part of the graph, and other threads can go on using the device.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, RwLock};
use std::thread::{self, ThreadId};

use candle_core::cuda::cudarc::driver::{CudaStream, sys};
use candle_core::{DType, Device, Shape, Tensor};

use super::driver::driver_error;
use super::workspace::{Allocator, Workspace};
use crate::{CannotRecord, Result};

/// Recordings share it. Waiting for a whole GPU fails during any of them, and spoils it.
static RECORDINGS: RwLock<()> = RwLock::new(());

/// Runs `work`, which may wait for a whole GPU, while no thread is recording.
pub(super) fn between_recordings<T>(work: impl FnOnce() -> T) -> T {
    let _alone = RECORDINGS.write().unwrap_or_else(PoisonError::into_inner);
    work()
}

struct Recording {
    thread: ThreadId,
    stream: Arc<CudaStream>,
    allocator: Allocator,
    outputs: Vec<Tensor>,
    /// One of them, which ops take turns at.
    scratch: Option<Tensor>,
}

/// The recording in progress, if there is one.
#[derive(Default)]
pub(super) struct Recorder(Mutex<Option<Recording>>);

/// Recorded launches, and the memory that they write.
pub struct Graph {
    executable: sys::CUgraphExec,
    _outputs: Vec<Tensor>,
}

// SAFETY: a graph belongs to no thread, and is not `Sync`, so it is used by one at a time.
unsafe impl Send for Graph {}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: it was created once and is destroyed once. The driver lets a running graph finish.
        unsafe { sys::cuGraphExecDestroy(self.executable) };
    }
}

impl Graph {
    pub(super) fn launch(&self, stream: &CudaStream) -> Result<()> {
        // SAFETY: the graph keeps its outputs alive, and `Backend::replay` says who keeps its inputs.
        unsafe { sys::cuGraphLaunch(self.executable, stream.cu_stream()) }.result().map_err(driver_error)
    }
}

impl Recorder {
    fn lock(&self) -> MutexGuard<'_, Option<Recording>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn with<T>(&self, action: impl FnOnce(&mut Recording) -> T) -> Option<T> {
        self.lock().as_mut().filter(|recording| recording.thread == thread::current().id()).map(action)
    }

    /// Where this thread's launches go, if it is recording.
    pub(super) fn stream(&self) -> Option<Arc<CudaStream>> {
        self.with(|recording| recording.stream.clone())
    }

    /// Whether a call from outside Sconce has spoiled this thread's recording. Every launch into it then fails.
    pub(super) fn is_spoiled(&self) -> bool {
        let status = self.stream().and_then(|stream| stream.capture_status().ok());
        status == Some(sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_INVALIDATED)
    }

    pub(super) fn keep(&self, output: &Tensor) {
        self.with(|recording| recording.outputs.push(output.clone()));
    }

    /// Exchanges the scratch space of this thread's recording, if it is making one.
    pub(super) fn swap_scratch(&self, scratch: Option<Tensor>) -> Option<Tensor> {
        self.with(|recording| std::mem::replace(&mut recording.scratch, scratch)).flatten()
    }

    /// # Safety
    /// No element may be read before it is written.
    pub(super) unsafe fn allocate(&self, shape: &Shape, dtype: DType, device: &Device) -> Option<Result<Tensor>> {
        // SAFETY: the caller's promise.
        self.with(|recording| unsafe { recording.allocator.allocate(shape, dtype, device) })
    }

    pub(super) fn record(
        &self,
        device: &CudaStream,
        workspace: &Workspace,
        work: &mut dyn FnMut() -> Result<()>,
    ) -> Result<Graph> {
        let _shared = RECORDINGS.read().unwrap_or_else(PoisonError::into_inner);
        let stream = device.context().new_stream().map_err(driver_error)?;
        match &mut *self.lock() {
            Some(_) => return Err(CannotRecord.into()),
            slot => {
                stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED).map_err(driver_error)?;
                *slot = Some(Recording {
                    thread: thread::current().id(),
                    stream: stream.clone(),
                    allocator: Allocator::new(workspace),
                    outputs: Vec::new(),
                    scratch: None,
                });
            }
        }
        let outcome = work();
        let outputs = self.lock().take().map(|recording| recording.outputs).unwrap_or_default();
        let (mut graph, mut executable) = (std::ptr::null_mut(), std::ptr::null_mut());
        // SAFETY: the pointers are to live handles, and the graph is destroyed once, after its last use.
        unsafe {
            let ended = sys::cuStreamEndCapture(stream.cu_stream(), &raw mut graph).result().map_err(driver_error);
            let made = outcome.and(ended).and_then(|()| {
                sys::cuGraphInstantiateWithFlags(&raw mut executable, graph, 0).result().map_err(driver_error)
            });
            if !graph.is_null() {
                sys::cuGraphDestroy(graph);
            }
            made.map(|()| Graph { executable, _outputs: outputs })
        }
    }
}
