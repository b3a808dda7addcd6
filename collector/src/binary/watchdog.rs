//! Runs work that reads files on a thread of its own, so that a file system that stops answering costs that thread
//! and not the caller. Only time spent inside one call to the file system counts, so long work is never cut short.

use std::cell::OnceCell;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::Unusable;

/// A call is given up on after one to two of these.
const PATIENCE: Duration = Duration::from_secs(3);
const MAX_STUCK_THREADS: usize = 128;

/// The threads given up on, with the device of the file that each was working for.
type Stuck = Vec<(Option<u64>, JoinHandle<()>)>;
static STUCK: Mutex<Stuck> = Mutex::new(Vec::new());

thread_local! {
    /// Counts entries to and exits from the file system, so it is odd during a call.
    static CALLS: OnceCell<Arc<AtomicU64>> = const { OnceCell::new() };
}

/// Marks one call that a file system might never answer. These do not nest.
pub fn blocking<T>(call: impl FnOnce() -> T) -> T {
    let count = || CALLS.with(|calls| calls.get().map(|calls| calls.fetch_add(1, Ordering::Relaxed)));
    count();
    let result = call();
    count();
    result
}

/// Runs `work`, unless earlier work for the same device is still stuck.
pub fn watch<T: Send + 'static>(device: Option<u64>, work: impl FnOnce() -> T + Send + 'static) -> Result<T, Unusable> {
    watch_with(PATIENCE, device, work)
}

fn watch_with<T: Send + 'static>(
    patience: Duration,
    device: Option<u64>,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, Unusable> {
    {
        let stuck = still_stuck();
        if stuck.len() >= MAX_STUCK_THREADS || stuck.iter().any(|(other, _)| device.is_some() && *other == device) {
            return Err(Unusable::Stalled);
        }
    }
    let calls = Arc::new(AtomicU64::new(0));
    let (sender, receiver) = mpsc::sync_channel(1);
    let their_calls = calls.clone();
    let thread = thread::Builder::new().name("read-file".into()).stack_size(16 << 20).spawn(move || {
        CALLS.with(|calls| drop(calls.set(their_calls)));
        // Nobody listens once the work has been given up on.
        let _ = sender.send(work());
    })?;
    let mut seen = 0;
    loop {
        match receiver.recv_timeout(patience) {
            Ok(result) => {
                // Waiting for the exit lets the next thread reuse this one's stack and heap.
                let _ = thread.join();
                return Ok(result);
            }
            Err(RecvTimeoutError::Disconnected) => return Err(Unusable::Malformed("its reader failed")),
            Err(RecvTimeoutError::Timeout) => {
                let now = calls.load(Ordering::Relaxed);
                if now == seen && now % 2 == 1 {
                    still_stuck().push((device, thread));
                    return Err(Unusable::Stalled);
                }
                seen = now;
            }
        }
    }
}

fn still_stuck() -> MutexGuard<'static, Stuck> {
    let mut stuck = STUCK.lock().unwrap_or_else(PoisonError::into_inner);
    stuck.retain(|(_, thread)| !thread.is_finished());
    stuck
}

#[cfg(test)]
mod tests {
    use super::*;

    const SHORT: Duration = Duration::from_millis(10);

    #[test]
    fn a_stalled_device_is_given_up_on_until_it_answers_and_others_are_unaffected() {
        let (stalled, healthy) = (Some(u64::MAX), Some(u64::MAX - 1));
        let (answer, waiting) = mpsc::channel::<()>();
        assert_eq!(watch_with(SHORT, stalled, move || blocking(|| waiting.recv())), Err(Unusable::Stalled));
        assert_eq!(watch(stalled, || 1), Err(Unusable::Stalled));
        assert_eq!(watch(healthy, || 1), Ok(1));
        drop(answer);
        while watch(stalled, || 1) != Ok(1) {
            thread::sleep(SHORT);
        }
    }

    #[test]
    fn long_work_is_not_mistaken_for_a_stall() {
        assert_eq!(watch_with(SHORT, None, || thread::sleep(SHORT * 6)), Ok(()));
    }
}
