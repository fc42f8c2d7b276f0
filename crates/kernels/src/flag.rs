//! Where checks say that they failed, without anyone waiting for them.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, OnceLock, PoisonError};

use candle_core::{Device, Tensor};

use crate::memory::Buffer;
use crate::ops::causal::launch_attention_checks;
use crate::ops::checksum::{launch_batch_checks, launch_layer_checks};
use crate::{Backend, Result};

const CLEAR: u32 = u32::MAX;
/// Checks that are put off keep their tensors alive. With this many tokens between them, a launch costs them little.
const MAX_PUT_OFF_TOKENS: usize = 8192;

/// Holds the smallest label of the checks that failed.
pub struct FaultFlag {
    host: AtomicU32,
    gpu: Option<Device>,
    /// Made for the first check there. A replayed pass has none, since its graph holds a flag of its own.
    on_gpu: OnceLock<Tensor>,
    queues: Mutex<[Queue; 3]>,
}

/// The checks that a GPU puts off. While decoding, a launch for each would cost as much as the layer.
#[derive(Clone, Copy)]
pub(crate) enum CheckKind {
    Layer,
    /// A layer that is one plain product of many tokens.
    Batch,
    Attention,
}

#[derive(Default)]
struct Queue {
    /// The checks' arguments, one struct after another.
    table: Vec<u32>,
    count: usize,
    /// The most that one of them has.
    tokens: usize,
    tensors: Vec<Tensor>,
    caches: Vec<Tensor>,
}

impl FaultFlag {
    /// A flag that no check has raised.
    pub fn new(backend: &Backend) -> Result<Self> {
        let gpu = backend.gpu().map(|_| backend.device().clone());
        Ok(Self { host: AtomicU32::new(CLEAR), gpu, on_gpu: OnceLock::new(), queues: Mutex::default() })
    }

    /// Waits for the checks so far, and returns the first label that failed.
    pub fn read(&self, backend: &Backend) -> Result<Option<usize>> {
        self.launch_pending(backend)?;
        let label = match self.on_gpu.get() {
            Some(word) => backend.to_host(word)?.to_vec1::<u32>()?[0],
            None => self.host.load(Ordering::Relaxed),
        };
        Ok((label != CLEAR).then_some(label as usize))
    }

    /// Launches the checks that were put off. A recording must end with this.
    pub fn launch_pending(&self, backend: &Backend) -> Result<()> {
        self.launch(backend, CheckKind::Layer)?;
        self.launch(backend, CheckKind::Batch)?;
        self.launch(backend, CheckKind::Attention)
    }

    pub(crate) fn raise(&self, label: usize) {
        self.host.fetch_min(label as u32, Ordering::Relaxed);
    }

    pub(crate) fn buffer(&self) -> Result<Buffer<'_>> {
        let Some(gpu) = &self.gpu else { return Ok(Buffer::ABSENT) };
        if let Some(word) = self.on_gpu.get() {
            return Buffer::of(word);
        }
        let word = Tensor::new(&[CLEAR], gpu)?;
        Buffer::of(self.on_gpu.get_or_init(|| word))
    }

    /// Keeps `caches` until the attention checks are launched. A recording does not, since each replay's table names its own.
    pub(crate) fn hold_caches(&self, caches: impl Iterator<Item = Tensor>) {
        self.queues.lock().unwrap_or_else(PoisonError::into_inner)[CheckKind::Attention as usize].caches.extend(caches);
    }

    /// Queues `checks`, which are of so many `tokens` each.
    ///
    /// # Safety
    /// `Check` must be the struct that the kernel of `kind` reads, without padding, and point only into `tensors`.
    pub(crate) unsafe fn put_off<Check>(
        &self,
        backend: &Backend,
        kind: CheckKind,
        checks: &[Check],
        tokens: usize,
        tensors: Vec<Tensor>,
    ) -> Result<()> {
        let is_full = {
            let queue = &mut self.queues.lock().unwrap_or_else(PoisonError::into_inner)[kind as usize];
            // SAFETY: the caller's promise, and such a struct is aligned to eight bytes.
            queue
                .table
                .extend(unsafe { std::slice::from_raw_parts(checks.as_ptr().cast::<u32>(), size_of_val(checks) / 4) });
            queue.count += checks.len();
            queue.tokens = queue.tokens.max(tokens);
            queue.tensors.extend(tensors);
            queue.count * queue.tokens >= MAX_PUT_OFF_TOKENS
        };
        if is_full { self.launch(backend, kind) } else { Ok(()) }
    }

    fn launch(&self, backend: &Backend, kind: CheckKind) -> Result<()> {
        let queue = std::mem::take(&mut self.queues.lock().unwrap_or_else(PoisonError::into_inner)[kind as usize]);
        let Some(gpu) = backend.gpu().filter(|_| queue.count > 0) else { return Ok(()) };
        // This copy is no part of a recording, whose addresses never change.
        let table = Tensor::new(queue.table, backend.device())?;
        for tensor in queue.tensors.iter().chain([&table]) {
            gpu.keep_if_recording(tensor);
        }
        let buffers = [Buffer::of(&table)?, self.buffer()?];
        match kind {
            CheckKind::Layer => launch_layer_checks(gpu, buffers, queue.count, queue.tokens),
            CheckKind::Batch => launch_batch_checks(gpu, buffers, queue.count, queue.tokens),
            CheckKind::Attention => launch_attention_checks(gpu, buffers, queue.count, queue.tokens),
        }
    }
}
