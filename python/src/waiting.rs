//! Waits for other threads without the GIL, and lets Ctrl-C through.

use std::sync::mpsc::{Receiver, RecvTimeoutError, sync_channel};
use std::time::Duration;

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use stackslice::Worker;

use crate::error::exception;

/// How soon a signal is noticed.
const PATIENCE: Duration = Duration::from_millis(50);

/// Calls `attempt`, which may wait for the time that it is given, until it has a result.
pub fn until<T: Send>(py: Python<'_>, mut attempt: impl FnMut(Duration) -> Option<T> + Send) -> PyResult<T> {
    loop {
        py.check_signals()?;
        if let Some(result) = py.detach(|| attempt(PATIENCE)) {
            return Ok(result);
        }
    }
}

pub fn receive<T: Send>(py: Python<'_>, receiver: &mut Receiver<T>) -> PyResult<T> {
    let attempt = move |patience| match receiver.recv_timeout(patience) {
        Err(RecvTimeoutError::Timeout) => None,
        received => Some(received),
    };
    until(py, attempt)?.map_err(|_| PyRuntimeError::new_err("a thread of stackslice panicked"))
}

/// Does `work` on another thread, which is left to end by itself if a signal's handler raises.
pub fn run<T: Send + 'static>(
    py: Python<'_>,
    work: impl FnOnce() -> Result<T, stackslice::Error> + Send + 'static,
) -> PyResult<T> {
    let (sender, mut receiver) = sync_channel(1);
    let _worker = Worker::spawn(move || drop(sender.send(work())))?;
    receive(py, &mut receiver)?.map_err(|error| exception(py, error))
}
