//! The threads that empty the kernel's rings. A slow file never holds them up.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use foldhash::HashSet;
use rustix::event::epoll;

use super::backlog::{Backlog, Batch};
use super::error::failed;
use super::parting::Partings;
use super::record::Record;
use super::sample_ring::{Next, SampleRing};
use super::scripts::Scripts;
use super::tracker::USUAL_QUEUE;
use super::wire::{Header, IDLE_TASK};
use super::{LiveError, Shared, lock, now};
use crate::event::{Event, EventKind, Pid, Sink, Snapshot, StackSlice};

/// Side-band records come in bursts. A pause of this part of the latency gathers one, and is short beside the life
/// of most processes.
const SIDE_BAND_PAUSES: u32 = 200;
/// For this part of the latency, a batch leaves its samples in a roomy ring while the backlog is worked off. Most
/// waits are shorter, and copying deep stacks costs more than unwinding them.
const BACKLOG_PAUSES: u32 = 200;
/// A new CPU is looked for after this many times the latency.
const WATCH_LATENCIES: u32 = 5;
/// A record that takes this long is the copy of a sleeping thread whose stack lies on a stalled file system.
const STUCK: Duration = Duration::from_secs(5);
/// Ahead of the programs being profiled, which would otherwise fill the ring while we wait for a CPU.
const NICENESS: i32 = -15;

/// Waits for any of some descriptors to be woken.
pub struct Wakeups(OwnedFd);

impl Wakeups {
    pub fn of<'a>(sources: impl IntoIterator<Item = BorrowedFd<'a>>) -> Result<Self, LiveError> {
        let wakeups = Self(epoll::create(epoll::CreateFlags::CLOEXEC).map_err(failed("epoll_create1"))?);
        sources.into_iter().try_for_each(|source| wakeups.add(source))?;
        Ok(wakeups)
    }

    fn add(&self, source: BorrowedFd<'_>) -> Result<(), LiveError> {
        // By edge: a BPF ring is readable with one record in it, but wakes us only for a batch.
        let flags = epoll::EventFlags::IN | epoll::EventFlags::ET;
        epoll::add(&self.0, source, epoll::EventData::new_u64(0), flags).map_err(failed("epoll_ctl"))
    }

    /// Whether one was woken within `timeout`.
    fn wait(&self, timeout: Duration) -> bool {
        let mut events = [std::mem::MaybeUninit::uninit(); 16];
        let woken = epoll::wait(self.0.as_fd(), &mut events, timeout.try_into().ok().as_ref());
        woken.is_ok_and(|(woken, _)| !woken.is_empty())
    }
}

/// Without `CAP_SYS_NICE` we run as we are.
pub fn raise_priority() {
    let _ = rustix::process::setpriority_process(Some(rustix::thread::gettid()), NICENESS);
}

/// Reads side-band records as they come, so that files are opened early, until the session is over.
pub fn follow_side_band(shared: &Shared, wakeups: &Wakeups, latency: Duration) {
    raise_priority();
    let (mut more, mut cpus_checked) = (false, Instant::now());
    while !shared.finished.load(Ordering::Acquire) {
        if more || wakeups.wait(latency * WATCH_LATENCIES) {
            let least = if lock(&shared.tracker).is_calm() { shared.calm_pause } else { Duration::ZERO };
            std::thread::sleep(least.max(latency / SIDE_BAND_PAUSES));
            // The rest of the burst is read now, and need not wake us again.
            wakeups.wait(Duration::ZERO);
            more = lock(&shared.tracker).advance(now());
        }
        if cpus_checked.elapsed() >= latency * WATCH_LATENCIES {
            cpus_checked = Instant::now();
            let rings = lock(&shared.cpus).mend();
            for ring in rings {
                // Without it, the ring is still read with each batch of samples.
                let _ = wakeups.add(ring.as_fd());
                lock(&shared.tracker).add_ring(ring, now());
            }
        }
    }
}

/// Names the idle task as the kernel and perf do. `/proc` does not list it.
fn idle_task(time: u64) -> Event<'static> {
    let name: Arc<str> = "swapper".into();
    let snapshot = Snapshot { threads: vec![(IDLE_TASK, name.clone())], name, ..Snapshot::default() };
    Event { time, cpu: 0, pid: IDLE_TASK, tid: IDLE_TASK, kind: EventKind::Snapshot(Arc::new(snapshot)) }
}

/// What a shard must remember of the events that it has delivered.
#[derive(Default)]
struct Seen {
    /// Those whose maps the sink has been told, or has been promised.
    processes: HashSet<Pid>,
    partings: Partings,
}

impl Seen {
    fn observe(&mut self, event: &Event<'_>) {
        self.partings.observe(event);
        let known = match event.kind {
            EventKind::Snapshot(_) | EventKind::Exec { .. } => true,
            EventKind::Fork { parent_pid, .. } => self.processes.contains(&parent_pid),
            EventKind::Gone => false,
            _ => return,
        };
        if known {
            self.processes.insert(event.pid);
        } else {
            self.processes.remove(&event.pid);
        }
    }
}

pub struct Drain {
    shard: usize,
    ring: SampleRing,
    /// The bytes in it for which we are woken.
    batch_bytes: u64,
    wakeups: Wakeups,
    /// Side-band events that are later than the samples delivered so far.
    upcoming: VecDeque<Event<'static>>,
    seen: Seen,
    scripts: Scripts,
    slices: Vec<StackSlice>,
}

impl Drain {
    pub fn new(shard: usize, ring: SampleRing, batch_bytes: u64, wakeups: Wakeups, scripts: Scripts) -> Self {
        Self {
            shard,
            ring,
            batch_bytes,
            wakeups,
            upcoming: VecDeque::new(),
            seen: Seen::default(),
            scripts,
            slices: Vec::new(),
        }
    }

    /// Runs until sampling has stopped and the ring is empty. No event waits much longer than `latency`.
    pub fn run<S: Sink>(mut self, shared: &Shared, backlog: &Backlog<S>, latency: Duration) {
        raise_priority();
        loop {
            let last = shared.stopped.load(Ordering::Acquire);
            let horizon = if last { u64::MAX } else { now() };
            let behind = self.deliver(horizon, shared, backlog, latency / BACKLOG_PAUSES);
            backlog.horizon.store(horizon, Ordering::Release);
            if last {
                return backlog.close();
            }
            if !behind {
                self.wakeups.wait(latency);
            }
        }
    }

    /// Delivers the events up to `horizon` in time order. Returns whether that took so long that much more is due.
    fn deliver<S: Sink>(
        &mut self,
        horizon: u64,
        shared: &Shared,
        backlog: &Backlog<S>,
        mut patience: Duration,
    ) -> bool {
        {
            // Whatever a sample from before the horizon depends on was reported before it, and so is there now.
            let mut tracker = lock(&shared.tracker);
            tracker.advance(horizon);
            tracker.collect(self.shard, &mut self.upcoming);
        }
        let mut batch = backlog.batch(&mut self.slices);
        let mut catch_up = |batch: &mut Batch<'_, S>, seen: &mut Seen, time| {
            while let Some(event) = self.upcoming.pop_front_if(|event| event.time <= time) {
                seen.observe(&event);
                batch.other(event);
            }
        };
        let (mut later, mut busy_since) = (false, None);
        loop {
            match self.ring.peek() {
                Next::Empty => break catch_up(&mut batch, &mut self.seen, horizon),
                // A parting copy can still be under way when sampling has stopped.
                Next::Busy if horizon == u64::MAX && busy_since.get_or_insert_with(Instant::now).elapsed() < STUCK => {
                    std::thread::yield_now();
                    continue;
                }
                Next::Busy => break later = true,
                Next::Record(bytes) if self.scripts.learn(bytes) => {}
                Next::Record(bytes) => match Record::parse(bytes) {
                    Some(record) if record.header.time > horizon => {
                        later = true;
                        break catch_up(&mut batch, &mut self.seen, horizon);
                    }
                    Some(record) => {
                        catch_up(&mut batch, &mut self.seen, record.header.time);
                        // Parting copies also come from outside a target cgroup, so only a sample makes a newcomer.
                        if let Some(sample) = self.seen.partings.complete(record) {
                            let Header { pid, time, .. } = *sample.header;
                            if self.seen.processes.insert(pid) {
                                match pid {
                                    IDLE_TASK => batch.other(idle_task(time)),
                                    _ => batch.wait_for(shared.resync.newcomer(pid, time)),
                                }
                            }
                            batch.sample(sample.with(self.scripts.resolve(sample.links)));
                        }
                    }
                    None => drop(backlog.dropped.fetch_add(1, Ordering::Relaxed)),
                },
            }
            self.ring.release();
            busy_since = None;
            if batch.is_queueing() && (1..self.batch_bytes).contains(&self.ring.waiting()) {
                backlog.pause_until_idle(&mut patience);
            }
        }
        self.upcoming.shrink_to(USUAL_QUEUE);
        if batch.overflowed {
            shared.resync.everything();
        }
        later && self.ring.waiting() >= self.batch_bytes
    }
}
