//! Lets the Python module wait for long work, and give it up at Ctrl-C.

use std::cell::OnceCell;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::error::{Error, Result};

/// A program that profiles itself gets no samples of threads with this name, or of those that they start.
pub const THREAD_NAME: &str = "stackslice-work";

thread_local! {
    static ABANDONED: OnceCell<Arc<AtomicBool>> = const { OnceCell::new() };
}

/// A thread that stops reading recordings once this is dropped. It is no part of the API.
#[doc(hidden)]
pub struct Worker(Arc<AtomicBool>);

impl Worker {
    /// Starts the thread.
    pub fn spawn(work: impl FnOnce() + Send + 'static) -> io::Result<Self> {
        let worker = Self(Arc::default());
        let abandoned = worker.0.clone();
        std::thread::Builder::new().name(THREAD_NAME.into()).spawn(move || {
            ABANDONED.with(|cell| drop(cell.set(abandoned)));
            work();
        })?;
        Ok(worker)
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

pub fn check_still_wanted() -> Result<()> {
    match ABANDONED.with(|cell| cell.get().is_some_and(|abandoned| abandoned.load(Ordering::Relaxed))) {
        true => Err(Error::new(&io::ErrorKind::Interrupted.into(), "interrupted")),
        false => Ok(()),
    }
}
