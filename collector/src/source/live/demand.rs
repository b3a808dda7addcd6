//! Tells whether a thread wanted a CPU throughout a recording. Samples cannot, where a quota or a neighbour held it back.

use std::fs;
use std::time::{Duration, Instant};

use super::procfs;
use crate::event::Pid;

/// Bounds the time that a start and an end take.
const MAX_THREADS: usize = 4096;

pub struct Demand {
    began: Instant,
    /// Each thread, with its [`runnable_time`] at the start.
    threads: Vec<(Pid, Duration)>,
}

impl Demand {
    pub fn watch(processes: &[Pid]) -> Self {
        let threads = processes.iter().flat_map(|&pid| procfs::threads(pid)).take(MAX_THREADS);
        Self { began: Instant::now(), threads: threads.filter_map(|tid| Some((tid, runnable_time(tid)?))).collect() }
    }

    /// The greatest part of the time so far in which one of the threads ran or waited for a CPU.
    pub fn highest(&self) -> f64 {
        let times = self.threads.iter().filter_map(|&(tid, before)| runnable_time(tid)?.checked_sub(before));
        times.max().unwrap_or_default().div_duration_f64(self.began.elapsed())
    }
}

fn runnable_time(tid: Pid) -> Option<Duration> {
    let text = fs::read_to_string(format!("/proc/{tid}/task/{tid}/schedstat")).ok()?;
    let mut fields = text.split(' ').map(|field| field.parse().ok().map(Duration::from_nanos));
    let running = fields.next()??;
    let waiting = fields.next()??;
    Some(running + waiting)
}
