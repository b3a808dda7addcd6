//! Where finished profiles go: memory, a directory, and servers by way of a spool. One thread encodes and writes, and
//! one for each server sends, so that neither a disk nor a server can hold up sampling.

mod answer;
mod batch;
mod clock;
mod directory;
mod file_name;
mod folder;
mod locked_folder;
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
mod writer;

use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use prometheus_client::registry::Registry;

use super::recent::Recent;
use crate::mutex::lock;
use crate::profile::Profile;
use directory::{Directory, PPROF};
use folder::Bounds;
use metrics::Metrics;
use sender::Sender;
use server::Server;
pub use server::certificates;
pub use settings::Settings;
use spool::Spool;
use writer::{Inlet, Writer};

/// How long closing waits. What servers have not taken by then stays in the spool.
const DISK_PATIENCE: Duration = Duration::from_secs(10);
const SERVER_PATIENCE: Duration = Duration::from_secs(5);

/// One for each interval that has ended. It is dropped once that is written, so their number tells how many wait.
pub type Ticket = Arc<()>;

pub struct Outlet {
    profiles: mpsc::Sender<(Profile, Ticket)>,
    writer: Running,
    senders: Vec<(Running, Arc<Mutex<Spool>>)>,
}

impl Outlet {
    /// Checks the settings, and begins to send what an earlier run left.
    pub fn start(settings: &Settings, recent: Arc<Recent>, registry: &mut Registry) -> Result<Self> {
        let servers = Server::all(settings)?;
        let families = Metrics::register(registry);
        let mut writer = Writer { recent, directory: None, inlets: Vec::new(), metrics: Vec::new() };
        let kept = Bounds { age: settings.keep_age, bytes: settings.keep_size };
        if let Some(path) = settings.output_dir(!servers.is_empty()) {
            let metrics = writer.metrics.push_mut(families.of("directory")).clone();
            let directory = Directory::open(&path, &[PPROF], kept, metrics)
                .map_err(|error| anyhow!("cannot write in {}: {error}; choose another --output-dir", path.display()))?;
            writer.directory = Some(directory);
        }

        retire_unused_spools(settings, &servers, kept);
        let root = settings.spool_dir();
        let kept_for_each = Bounds { bytes: kept.bytes / servers.len().max(1) as u64, ..kept };
        let mut senders = Vec::new();
        for server in servers {
            let protocol = server.protocol;
            let metrics = writer.metrics.push_mut(families.of(protocol.name)).clone();
            let bounds = Bounds { age: settings.spool_age.unwrap_or(protocol.max_age), bytes: settings.spool_size };
            let spool = Spool::open(&root, Some(server.recipient()), bounds, kept_for_each, metrics.clone())
                .map_err(|error| anyhow!("cannot write in {}: {error}; choose another --spool-dir", root.display()))?;
            let spool = Arc::new(Mutex::new(spool));
            let (tell, news) = mpsc::sync_channel(1);
            writer.inlets.push(Inlet { protocol, labels: settings.otlp_label.clone(), spool: spool.clone(), tell });
            let sender = Sender { post: move |body: &[u8]| server.send(body), spool: spool.clone(), metrics, news };
            senders.push((Running::spawn(protocol.name, || sender.run())?, spool));
        }

        let (profiles, backlog) = mpsc::channel();
        Ok(Self { profiles, writer: Running::spawn("outlet", || writer.run(backlog))?, senders })
    }

    /// Never waits. The caller bounds the queue, by the tickets that it has out.
    pub fn submit(&self, profile: Profile, ticket: Ticket) {
        if self.profiles.send((profile, ticket)).is_err() {
            log::warn!("dropped a profile, as the thread that writes them has failed");
        }
    }

    /// Writes what was submitted and tries once more to send it.
    pub fn close(self) {
        let start = Instant::now();
        drop(self.profiles);
        if !self.writer.ends_by(start + DISK_PATIENCE) {
            return log::warn!("gave up waiting for the last profile to be written");
        }
        for (sender, spool) in self.senders {
            sender.ends_by(start + SERVER_PATIENCE);
            lock(&spool).close();
        }
    }
}

/// Turns into profiles what an earlier run spooled for a protocol that now has no server.
fn retire_unused_spools(settings: &Settings, servers: &[Server], kept: Bounds) {
    let root = settings.spool_dir();
    for name in [pyroscope::PROTOCOL.name, otlp::PROTOCOL.name] {
        let is_used = servers.iter().any(|server| server.protocol.name == name);
        if is_used || !root.join(name).read_dir().is_ok_and(|mut files| files.next().is_some()) {
            continue;
        }
        let unbounded = Bounds { age: Duration::MAX, bytes: u64::MAX };
        match Spool::open(&root, None, unbounded, kept, Metrics::default().of(name)) {
            Ok(spool) => spool.retire(),
            // Another agent may be sending it.
            Err(error) => log::info!("{} is left as it is: {error}", root.join(name).display()),
        }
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
