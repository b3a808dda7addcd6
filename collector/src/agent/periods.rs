//! Cuts the one stream of samples into periods: the intervals, and those that clients ask for.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};

use super::exclusions::{self, Exclusions};
use super::finisher::{Finisher, Period};
use super::labels::{Labeller, Runner};
use super::metrics::Metrics;
use super::request::{self, Narrowing, Request};
use super::schedule::{Open, Schedule};
use crate::aggregate::{Collector, Tally};
use crate::source::live::{Presence, Session};
use crate::text::printable;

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

pub struct Periods {
    pub session: Session<Collector>,
    pub labeller: Labeller,
    pub exclusions: Exclusions,
    pub finisher: Finisher,
    pub metrics: Arc<Metrics>,
    pub schedule: Schedule,
}

impl Periods {
    /// Runs until told to stop or the target is gone, and then sees the last samples out.
    pub fn run(mut self, commands: &Receiver<Command>, mut target: Presence) -> Result<()> {
        let has_rules = !self.exclusions.rules.is_empty();
        let tick = if has_rules { TICK_WITH_RULES } else { TICK };
        let (mut harvested, mut told) = (Tally::default(), BTreeSet::new());
        let loss = loop {
            let next_end = self.schedule.next_end();
            let asked = match commands.recv_timeout(tick.min(next_end.saturating_duration_since(Instant::now()))) {
                Ok(Command::Profile(request)) => Some(request),
                Err(RecvTimeoutError::Timeout) => None,
                Ok(Command::Stop) | Err(RecvTimeoutError::Disconnected) => break None,
            };
            let now = Instant::now();
            if self.session.catch_up(CATCH_UP) {
                self.metrics.beat();
            }
            // An emptied collector must learn each address anew, so samples stay in it until they are needed.
            if has_rules || asked.is_some() || next_end <= now {
                self.harvest(&mut harvested);
            } else {
                self.learn_cgroups();
            }
            self.count(harvested.clone());
            let notes = self.session.notes();
            notes.difference(&told).for_each(|note| log::warn!("{}", printable(note)));
            told = notes;
            self.schedule.requests.retain(|(_, request)| !request.reply.is_closed());
            self.answer(|open| open.ends <= now)?;
            self.schedule.requests.extend(asked.map(|request| (Open::new(request.length), request)));
            if self.schedule.interval.ends <= now {
                self.end_interval()?;
            }
            if let loss @ Some(_) = target.loss() {
                break loss;
            }
        };
        let stopped = self.session.stop();
        self.harvest(&mut harvested);
        self.count(harvested);
        let last = self.schedule.turn();
        self.finisher.interval(self.close(last, &Narrowing::default()))?;
        self.answer(|_| true)?;
        self.finisher.close()?;
        stopped?;
        match loss {
            Some(loss) => bail!("{loss}; start the agent again once its target is back"),
            None => Ok(()),
        }
    }

    /// Gives the samples since the last call to every open period, and adds them to `tally`.
    fn harvest(&mut self, tally: &mut Tally) {
        let shards: Vec<_> = self.session.sinks().map(|mut sink| sink.take()).collect();
        // Only now, so that each of these samples' cgroups has been heard of.
        self.learn_cgroups();
        for samples in shards {
            tally.absorb(&samples.tally);
            self.exclusions.learn(&samples, &self.labeller, self.session.cgroups());
            self.schedule.add(samples);
        }
    }

    fn learn_cgroups(&mut self) {
        for (cgroup, path) in self.session.cgroups().take_paths() {
            self.labeller.learn(cgroup, &path);
        }
    }

    /// Brings the metrics up to date. `tally` lacks the samples that are still in the collectors.
    fn count(&mut self, mut tally: Tally) {
        self.session.sinks().for_each(|sink| tally.absorb(sink.tally()));
        self.metrics.count(&tally);
        if let Ok(counts) = self.session.counts() {
            self.metrics.follow(&counts);
        }
        self.metrics.entries("cgroups", self.labeller.cgroups());
        self.metrics.entries("exclusions", self.exclusions.count());
    }

    fn answer(&mut self, is_due: impl Fn(&Open) -> bool) -> Result<()> {
        let due: Vec<_> = self.schedule.requests.extract_if(.., |(open, _)| is_due(open)).collect();
        due.into_iter()
            .try_for_each(|(open, request)| self.finisher.request(self.close(open, &request.narrowing), request))
    }

    fn end_interval(&mut self) -> Result<()> {
        self.exclusions.review(&self.labeller, self.session.cgroups());
        if self.finisher.is_behind() {
            self.metrics.prolonged.inc();
            self.schedule.prolong();
            return Ok(());
        }
        let ended = self.schedule.turn();
        self.finisher.interval(self.close(ended, &Narrowing::default()))?;
        self.labeller.forget(request::LONGEST.max(exclusions::LIFETIME) + self.schedule.length);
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
