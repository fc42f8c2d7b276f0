//! Random weights in a second or so, at any size.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use sconce_runtime::ops::{Format, Matrix};
use sconce_runtime::{Result, Rng};

use crate::qwen3::Qwen3Config;

/// Values that are really drawn. The count is prime, so no two rows are alike.
const DRAWN: usize = 1_000_003;
/// Far more than any processor's cache, so that matrices which share memory are no faster for it.
const MAX_BYTES: usize = 5 << 28;

/// Matrices are windows into this, one after the other and then from the start again.
pub(super) struct Pool {
    bytes: Vec<u8>,
    next: AtomicUsize,
}

struct Window(Arc<Pool>, Range<usize>);

impl AsRef<[u8]> for Window {
    fn as_ref(&self) -> &[u8] {
        self.0.bytes.get(self.1.clone()).unwrap_or_default()
    }
}

impl Pool {
    pub(super) fn new(config: &Qwen3Config, seed: u64) -> Self {
        let mut rng = Rng::new(seed);
        let bf16 = |_| (((0.02 * rng.normal()).to_bits() >> 16) as u16).to_le_bytes();
        let drawn: Vec<u8> = (0..DRAWN).flat_map(bf16).collect();
        let len =
            (2 * config.parameter_count() as usize).min(MAX_BYTES).max(2 * config.vocab_size * config.hidden_size);
        Self { bytes: drawn.repeat(len.div_ceil(drawn.len())), next: AtomicUsize::new(0) }
    }

    pub(super) fn matrix(self: &Arc<Self>, shape: [usize; 2]) -> Result<Matrix> {
        let (len, next) = (Format::Bf16.bytes(shape), self.next.load(Ordering::Relaxed));
        let start = if next + len <= self.bytes.len() { next } else { 0 };
        self.next.store(start + len, Ordering::Relaxed);
        Matrix::new(Format::Bf16, shape, Arc::new(Window(self.clone(), start..start + len)), Vec::new())
    }
}
