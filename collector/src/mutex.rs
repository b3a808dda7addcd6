//! Takes a lock whether or not it is poisoned.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// A panic on one thread is reported when it is joined, and need not spread to the others.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
