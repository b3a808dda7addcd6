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

/// While this lives, a second signal ends the process. Work after sampling can wait long for a server or a pipe.
pub struct Impatience {
    _alive: tokio::sync::oneshot::Sender<()>,
}

impl Impatience {
    pub fn allow() -> Self {
        let (_alive, dropped) = tokio::sync::oneshot::channel::<()>();
        let listen = async {
            let Ok(mut signals) = Signals::new() else { return };
            // One may be only an echo of the signal that ended the sampling.
            signals.next().await;
            say!("Still writing the result. Ctrl-C again gives it up.");
            std::process::exit(128 + signals.next().await.as_raw());
        };
        let _ = std::thread::Builder::new().spawn(move || {
            let Ok(runtime) = tokio::runtime::Builder::new_current_thread().enable_io().build() else { return };
            runtime.block_on(async {
                tokio::select! {
                    () = listen => {}
                    _ = dropped => {}
                }
            });
        });
        Self { _alive }
    }
}
