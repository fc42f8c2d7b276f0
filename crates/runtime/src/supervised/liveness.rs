//! Tells a job that hangs from one that only waits.

use std::sync::Once;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use super::link::{Message, PULSE, send};

static PRODUCTS: AtomicU64 = AtomicU64::new(0);
static COMPUTING: AtomicUsize = AtomicUsize::new(0);
static WAITING: AtomicUsize = AtomicUsize::new(0);

pub(crate) fn note_progress() {
    PRODUCTS.fetch_add(1, Relaxed);
}

/// Says again and again that the job is alive, unless it should be multiplying and is not.
pub(super) fn keep_pulse() {
    let mut last = 0;
    loop {
        std::thread::sleep(PULSE);
        let products = PRODUCTS.load(Relaxed);
        if products != last || COMPUTING.load(Relaxed) == 0 || WAITING.load(Relaxed) > 0 {
            send(&Message::Alive);
        }
        last = products;
    }
}

/// Lasts until it is dropped.
#[must_use]
pub struct Period(&'static AtomicUsize);

impl Period {
    /// Work that multiplies all the time.
    pub fn of_computing() -> Self {
        static FIRST: Once = Once::new();
        FIRST.call_once(|| send(&Message::Computing));
        Self::begin(&COMPUTING)
    }

    /// A wait that has a time limit of its own.
    pub fn of_waiting() -> Self {
        Self::begin(&WAITING)
    }

    fn begin(count: &'static AtomicUsize) -> Self {
        count.fetch_add(1, Relaxed);
        Self(count)
    }
}

impl Drop for Period {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}
