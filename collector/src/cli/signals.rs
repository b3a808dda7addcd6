//! The signals that end a recording.

use rustix::process::Signal;
use tokio::signal::unix::{self, SignalKind};

pub struct Signals {
    interrupt: unix::Signal,
    terminate: unix::Signal,
    /// `None` under `nohup`.
    hang_up: Option<unix::Signal>,
}

impl Signals {
    pub fn new() -> std::io::Result<Self> {
        // SAFETY: no handler is installed, and one that was is put back.
        let ignored = unsafe {
            let previous = libc::signal(libc::SIGHUP, libc::SIG_IGN);
            libc::signal(libc::SIGHUP, previous);
            previous == libc::SIG_IGN
        };
        Ok(Self {
            interrupt: unix::signal(SignalKind::interrupt())?,
            terminate: unix::signal(SignalKind::terminate())?,
            hang_up: (!ignored).then(|| unix::signal(SignalKind::hangup())).transpose()?,
        })
    }

    pub async fn next(&mut self) -> Signal {
        tokio::select! {
            _ = self.interrupt.recv() => Signal::INT,
            _ = self.terminate.recv() => Signal::TERM,
            Some(()) = async { self.hang_up.as_mut()?.recv().await } => Signal::HUP,
        }
    }
}
