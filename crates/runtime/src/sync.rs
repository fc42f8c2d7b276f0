use std::sync::{Mutex, MutexGuard, PoisonError};

/// A poisoned lock only means that a caller's closure panicked; the data is still whole.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
