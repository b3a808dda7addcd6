//! Where finished profiles go: memory, a directory, and servers by way of a spool. One thread encodes and writes, and
//! one for each server sends, so that neither a disk nor a server can hold up sampling.

mod directory;
mod folder;
mod metrics;
mod otlp;
mod protocol;
mod pyroscope;
pub mod secret;
mod sender;
mod server;
mod settings;
mod split;
mod spool;
#[cfg(test)]
mod tests;
mod trouble;

use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant, UNIX_EPOCH};

use anyhow::{Context, Result};
use bytes::Bytes;
use prometheus_client::registry::Registry;

use super::recent::Recent;
use crate::export::Format;
use crate::mutex::lock;
use crate::profile::Profile;
use directory::Directory;
use folder::Bounds;
use metrics::{Loss, Metrics};
use protocol::Protocol;
use sender::Sender;
use server::Server;
pub use server::certificates;
pub use settings::Settings;
use spool::Spool;

/// How many profiles may wait for a slow disk.
const BACKLOG: usize = 4;
/// How long closing waits. What servers have not taken by then stays in the spool.
const DISK_PATIENCE: Duration = Duration::from_secs(10);
const SERVER_PATIENCE: Duration = Duration::from_secs(5);

pub struct Outlet {
    profiles: SyncSender<Profile>,
    metrics: Vec<Metrics>,
    writer: Running,
    senders: Vec<Running>,
}

impl Outlet {
    /// Checks the settings, and begins to send what an earlier run left.
    pub fn start(settings: &Settings, recent: Arc<Recent>, registry: &mut Registry) -> Result<Self> {
        let (servers, families) = (Server::all(settings)?, Metrics::register(registry));
        let mut all_metrics = Vec::new();
        let mut metrics_of = |outlet| all_metrics.push_mut(families.of(outlet)).clone();
        let kept = Bounds { age: settings.keep_age, bytes: settings.keep_size };
        let output_dir = settings.output_dir(!servers.is_empty());
        let mut directory = output_dir.map(|path| Directory::open(&path, kept, metrics_of("directory"))).transpose()?;

        let (mut inlets, mut senders) = (Vec::new(), Vec::new());
        for server in servers {
            let (protocol, metrics) = (server.protocol, metrics_of(server.protocol.name));
            let bounds = Bounds { age: settings.spool_age, bytes: settings.spool_size };
            let spool = Spool::open(&settings.spool_dir().join(protocol.name), bounds, metrics.clone())?;
            let (spool, (tell, news)) = (Arc::new(Mutex::new(spool)), mpsc::sync_channel(1));
            inlets.push(Inlet { protocol, spool: spool.clone(), metrics: metrics.clone(), tell });
            senders.push(Running::spawn(protocol.name, || Sender { server, spool, metrics, news }.run())?);
        }

        let (profiles, backlog) = mpsc::sync_channel::<Profile>(BACKLOG);
        let metrics = all_metrics.clone();
        let writer = Running::spawn("outlet", move || {
            for profile in backlog {
                let mut pprof = Vec::new();
                // This also checks the profile, as the protocols require.
                if let Err(error) = Format::Pprof.write(&profile, &mut pprof) {
                    log::warn!("dropped a profile: {error}");
                    metrics.iter().for_each(|metrics| metrics.dropped(Loss::Unencodable, 1));
                    continue;
                }
                let pprof = Bytes::from(pprof.into_boxed_slice());
                recent.keep(&profile, pprof.clone());
                // The spools come first: a profile that shows in the directory is safe for every server.
                inlets.iter().for_each(|inlet| inlet.add(&profile));
                directory.iter_mut().for_each(|directory| directory.write(UNIX_EPOCH + profile.start, &pprof));
            }
        })?;
        Ok(Self { profiles, metrics: all_metrics, writer, senders })
    }

    /// Never blocks: behind a disk that hangs, the profile is dropped and counted.
    pub fn submit(&self, profile: Profile) {
        if self.profiles.try_send(profile).is_err() {
            log::warn!("dropped a profile, as earlier ones are still being written");
            self.metrics.iter().for_each(|metrics| metrics.dropped(Loss::BacklogFull, 1));
        }
    }

    /// Writes what was submitted and tries once more to send it, within ten seconds.
    pub fn close(self) {
        let start = Instant::now();
        drop(self.profiles);
        if !self.writer.ends_by(start + DISK_PATIENCE) {
            log::warn!("gave up waiting for the last profile to be written");
        }
        for sender in self.senders {
            sender.ends_by(start + SERVER_PATIENCE);
        }
    }
}

/// The writer's end of a spool.
struct Inlet {
    protocol: &'static Protocol,
    spool: Arc<Mutex<Spool>>,
    metrics: Metrics,
    tell: SyncSender<()>,
}

impl Inlet {
    fn add(&self, profile: &Profile) {
        match (self.protocol.encode)(profile) {
            Ok(bodies) => lock(&self.spool).add(UNIX_EPOCH + profile.start, bodies),
            Err(error) => {
                log::warn!("{}: dropped a profile: {error}", self.protocol.name);
                self.metrics.dropped(Loss::Unencodable, 1);
            }
        }
        // When the channel is full, the sender has been told already.
        let _ = self.tell.try_send(());
    }
}

/// A thread whose end can be awaited with a deadline. The mutex lets threads share an [`Outlet`].
struct Running(Mutex<Receiver<()>>);

impl Running {
    fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<Self> {
        let (alive, ended) = mpsc::channel();
        let work = move || {
            let _alive = alive;
            work();
        };
        thread::Builder::new().name(name.into()).spawn(work).context("cannot start a thread")?;
        Ok(Self(Mutex::new(ended)))
    }

    fn ends_by(self, deadline: Instant) -> bool {
        let ended = self.0.into_inner().unwrap_or_else(PoisonError::into_inner);
        ended.recv_timeout(deadline.saturating_duration_since(Instant::now())) != Err(mpsc::RecvTimeoutError::Timeout)
    }
}
