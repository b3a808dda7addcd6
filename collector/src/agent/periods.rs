//! Cuts the one stream of samples into periods: the intervals, and those that clients ask for.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, bail};

use super::exclusions::{self, Exclusions};
use super::finisher::{Finisher, Period};
use super::labels::{Labeller, Runner};
use super::metrics::Metrics;
use super::request::{self, Narrowing, Request};
use crate::aggregate::{Aggregate, Collector};
use crate::source::live::{Presence, Session};

/// How often the metrics and the exclusions are brought up to date, and the kernel's table of cgroups is emptied.
const TICK: Duration = Duration::from_secs(5);
/// Unwanted work is sampled for this long at most before the kernel is told of it.
const TICK_WITH_RULES: Duration = Duration::from_secs(1);
/// Samples that wait for a file for longer than this go into the next period.
const CATCH_UP: Duration = Duration::from_secs(2);

pub enum Command {
    Profile(Request),
    Stop,
}

/// A period that has not ended.
struct Open {
    samples: Aggregate,
    start: SystemTime,
    began: Instant,
    ends: Instant,
}

impl Open {
    fn new(length: Duration) -> Self {
        let began = Instant::now();
        Self { samples: Aggregate::default(), start: SystemTime::now(), began, ends: began + length }
    }

    fn add(&mut self, samples: &Aggregate) {
        self.samples = std::mem::take(&mut self.samples).merge(samples);
    }
}

pub struct Periods {
    session: Session<Collector>,
    labeller: Labeller,
    exclusions: Exclusions,
    finisher: Finisher,
    metrics: Arc<Metrics>,
    length: Duration,
    interval: Open,
    requests: Vec<(Open, Request)>,
}

impl Periods {
    pub fn new(
        session: Session<Collector>,
        labeller: Labeller,
        exclusions: Exclusions,
        finisher: Finisher,
        metrics: Arc<Metrics>,
        length: Duration,
    ) -> Self {
        let interval = Open::new(length);
        Self { session, labeller, exclusions, finisher, metrics, length, interval, requests: Vec::new() }
    }

    /// Runs until told to stop or the target is gone, and then sees the last samples out.
    pub fn run(mut self, commands: &Receiver<Command>, target: &Presence) -> Result<()> {
        let tick = if self.exclusions.rules.is_empty() { TICK } else { TICK_WITH_RULES };
        let loss = loop {
            let next_end = self.requests.iter().map(|(open, _)| open.ends).fold(self.interval.ends, Instant::min);
            let asked = match commands.recv_timeout(tick.min(next_end.saturating_duration_since(Instant::now()))) {
                Ok(Command::Profile(request)) => Some(request),
                Err(RecvTimeoutError::Timeout) => None,
                Ok(Command::Stop) | Err(RecvTimeoutError::Disconnected) => break None,
            };
            let now = Instant::now();
            if self.session.catch_up(CATCH_UP) {
                self.metrics.beat();
            }
            self.harvest();
            self.requests.retain(|(_, request)| !request.reply.is_closed());
            self.answer(|open| open.ends <= now)?;
            self.requests.extend(asked.map(|request| (Open::new(request.length), request)));
            if self.interval.ends <= now {
                self.end_interval()?;
            }
            if let loss @ Some(_) = target.loss() {
                break loss;
            }
        };
        let stopped = self.session.stop();
        self.harvest();
        let last = std::mem::replace(&mut self.interval, Open::new(self.length));
        self.finisher.interval(self.close(last, &Narrowing::default()))?;
        self.answer(|_| true)?;
        self.finisher.close()?;
        stopped?;
        match loss {
            Some(loss) => bail!("{loss}; start the agent again once its target is back"),
            None => Ok(()),
        }
    }

    /// Gives the samples since the last call to every open period.
    fn harvest(&mut self) {
        let shards: Vec<_> = self.session.sinks().map(|mut sink| sink.take()).collect();
        // Only now, so that each of these samples' cgroups has been heard of.
        for (cgroup, path) in self.session.cgroups().take_paths() {
            self.labeller.learn(cgroup, &path);
        }
        for samples in shards {
            self.metrics.count(&samples.tally);
            self.exclusions.learn(&samples, &self.labeller, self.session.cgroups());
            self.requests.iter_mut().for_each(|(open, _)| open.add(&samples));
            self.interval.add(&samples);
        }
        if let Ok(counts) = self.session.counts() {
            self.metrics.follow(&counts);
        }
        self.metrics.entries("cgroups", self.labeller.cgroups());
        self.metrics.entries("exclusions", self.exclusions.count());
    }

    fn answer(&mut self, is_due: impl Fn(&Open) -> bool) -> Result<()> {
        let due: Vec<_> = self.requests.extract_if(.., |(open, _)| is_due(open)).collect();
        due.into_iter()
            .try_for_each(|(open, request)| self.finisher.request(self.close(open, &request.narrowing), request))
    }

    fn end_interval(&mut self) -> Result<()> {
        // Ends keep to their grid, so that they do not drift, unless we were held up for a whole interval.
        let next = Open::new(self.length);
        let ends = Some(self.interval.ends + self.length).filter(|&ends| ends > next.began).unwrap_or(next.ends);
        self.exclusions.review(&self.labeller, self.session.cgroups());
        if self.finisher.is_behind() {
            self.metrics.prolonged.inc();
            self.interval.ends = ends;
            return Ok(());
        }
        let ended = std::mem::replace(&mut self.interval, Open { ends, ..next });
        self.finisher.interval(self.close(ended, &Narrowing::default()))?;
        self.labeller.forget(request::LONGEST.max(exclusions::LIFETIME) + self.length);
        Ok(())
    }

    /// Labels are given last of all, when the API server has had the most time to tell of a new pod.
    fn close(&self, Open { samples, start, began, .. }: Open, narrowing: &Narrowing) -> Period {
        let labels = samples.origins.iter().map(|source @ (origin, _)| {
            let labels = self.labeller.labels(origin.cgroup, Some(&Runner::of(source)));
            (!self.exclusions.rules.excludes(&labels) && narrowing.admits(origin.pid, &labels)).then_some(labels)
        });
        Period { labels: labels.collect(), samples, start, duration: began.elapsed() }
    }
}
