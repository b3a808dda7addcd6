//! Reads processes from `/proc` again when the side-band records were not enough, and notices those that are gone.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender, sync_channel};
use std::time::{Duration, Instant};

use foldhash::HashMap;

use super::side_band::News;
use super::{Shared, lock, now, procfs};
use crate::event::{Event, EventKind, Pid};

const MAX_REQUESTS: usize = 1024;
/// A sweep asks after every process, so it comes only after this many times the latency, or longer among many.
const SWEEP_LATENCIES: u32 = 10;
const SWEEP_PAUSE_PER_PROCESS: Duration = Duration::from_millis(60);
/// A process that keeps prompting readings, as one with a corrupt stack does, gets them ever less often.
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

pub enum Request {
    Process(Pid),
    /// A process of which nothing was known when it was sampled at this time, and where to send its state.
    Newcomer(Pid, u64, SyncSender<Event<'static>>),
    Everything,
    Stop,
}

/// Asks for readings. It never waits: a request that finds the queue full will be made again.
#[derive(Clone)]
pub struct Resync(SyncSender<Request>);

impl Resync {
    pub(super) fn new() -> (Self, Receiver<Request>) {
        let (sender, receiver) = sync_channel(MAX_REQUESTS);
        (Self(sender), receiver)
    }

    /// For a process that ran code outside its known mappings, say, as perf reports no `mremap`.
    pub fn process(&self, pid: Pid) {
        let _ = self.0.try_send(Request::Process(pid));
    }

    /// For a process that was moved into the target cgroup, which perf does not report.
    pub(super) fn newcomer(&self, pid: Pid, sampled: u64) -> Receiver<Event<'static>> {
        let (reply, state) = sync_channel(1);
        let _ = self.0.try_send(Request::Newcomer(pid, sampled, reply));
        state
    }

    /// Returns whether the request was taken.
    pub(super) fn everything(&self) -> bool {
        self.0.try_send(Request::Everything).is_ok()
    }

    pub(super) fn stop(&self) {
        let _ = self.0.try_send(Request::Stop);
    }
}

/// Queues a reading that adds a process's present state to the events.
pub(super) fn read(shared: &Arc<Shared>, pid: Pid) {
    lock(&shared.tracker).adopt(pid);
    let reader = shared.clone();
    shared.readers.add(pid, move || {
        let began = now();
        if let Some(state) = procfs::read_process(pid, reader.lifecycle) {
            lock(&reader.tracker).inject(began, pid, News::State(state));
        }
    });
}

fn read_newcomer(shared: &Arc<Shared>, pid: Pid, sampled: u64, reply: SyncSender<Event<'static>>) {
    lock(&shared.tracker).adopt(pid);
    let reader = shared.clone();
    shared.readers.add(pid, move || {
        let state = procfs::read_process(pid, reader.lifecycle);
        if let Some(event) = state.and_then(|state| lock(&reader.tracker).backdate(pid, sampled, state)) {
            let _ = reply.try_send(event);
        }
    });
}

pub(super) fn serve(shared: &Arc<Shared>, requests: &Receiver<Request>, latency: Duration) {
    let mut pauses: HashMap<Pid, (Instant, Duration)> = HashMap::default();
    let mut next_sweep = Instant::now() + latency * SWEEP_LATENCIES;
    let (mut stale, mut next_full_reading) = (false, Instant::now());
    while !shared.finished.load(Ordering::Acquire) {
        let due = if stale { next_sweep.min(next_full_reading) } else { next_sweep };
        match requests.recv_timeout(due.saturating_duration_since(Instant::now())) {
            Ok(Request::Process(pid)) => {
                let (until, pause) = pauses.entry(pid).or_insert((Instant::now(), FIRST_PAUSE));
                if Instant::now() >= *until {
                    read(shared, pid);
                    shared.resyncs.fetch_add(1, Ordering::Relaxed);
                    (*until, *pause) = (Instant::now() + *pause, LONGEST_PAUSE.min(*pause * 2));
                }
            }
            Ok(Request::Newcomer(pid, sampled, reply)) => read_newcomer(shared, pid, sampled, reply),
            Ok(Request::Everything) => stale = true,
            Ok(Request::Stop) | Err(RecvTimeoutError::Disconnected) => return,
            Err(RecvTimeoutError::Timeout) => {}
        }
        if stale && Instant::now() >= next_full_reading {
            next_full_reading = Instant::now() + FIRST_PAUSE;
            stale = !read_everything(shared);
        }
        shared.readers.begin();
        if Instant::now() >= next_sweep {
            let alive = sweep(shared);
            pauses.retain(|_, (until, _)| until.elapsed() < LONGEST_PAUSE);
            let pause = LONGEST_PAUSE.min(SWEEP_PAUSE_PER_PROCESS * alive as u32);
            next_sweep = Instant::now() + pause.max(latency * SWEEP_LATENCIES);
        }
    }
}

/// Returns false if it must be put off, as the last full reading may still be under way.
fn read_everything(shared: &Arc<Shared>) -> bool {
    if shared.readers.has_queue() {
        return false;
    }
    let tracked = lock(&shared.tracker).tracked();
    log::debug!("side-band records were lost; reading {} processes again", tracked.len());
    shared.resyncs.fetch_add(1, Ordering::Relaxed);
    tracked.into_iter().for_each(|pid| read(shared, pid));
    true
}

/// Exits can be missed, and one thread's exit does not tell of its process's. So ask.
/// Returns how many are alive.
fn sweep(shared: &Shared) -> usize {
    let began = now();
    let mut gone = lock(&shared.tracker).tracked();
    let tracked = gone.len();
    gone.retain(|&pid| {
        let pid = rustix::process::Pid::from_raw(pid as i32);
        rustix::process::getpriority_process(pid) == Err(rustix::io::Errno::SRCH)
    });
    let (alive, mut tracker) = (tracked - gone.len(), lock(&shared.tracker));
    gone.into_iter().for_each(|pid| tracker.inject(began, pid, News::Plain(EventKind::Gone)));
    drop(tracker);
    shared.opener.release_unused();
    alive
}
