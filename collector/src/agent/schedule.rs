//! The periods that have not ended: the current interval, and those that clients are waiting for.

use std::time::{Duration, Instant, SystemTime};

use super::request::Request;
use crate::aggregate::Aggregate;

pub struct Open {
    pub samples: Aggregate,
    pub start: SystemTime,
    pub began: Instant,
    pub ends: Instant,
}

impl Open {
    pub fn new(length: Duration) -> Self {
        let began = Instant::now();
        Self { samples: Aggregate::default(), start: SystemTime::now(), began, ends: began + length }
    }

    fn add(&mut self, samples: &Aggregate) {
        self.samples = std::mem::take(&mut self.samples).merge(samples);
    }
}

pub struct Schedule {
    /// Of an interval.
    pub length: Duration,
    pub interval: Open,
    pub requests: Vec<(Open, Request)>,
}

impl Schedule {
    pub fn new(length: Duration) -> Self {
        Self { length, interval: Open::new(length), requests: Vec::new() }
    }

    pub fn next_end(&self) -> Instant {
        self.requests.iter().map(|(open, _)| open.ends).fold(self.interval.ends, Instant::min)
    }

    /// Gives the samples to every period.
    pub fn add(&mut self, samples: Aggregate) {
        self.requests.iter_mut().for_each(|(open, _)| open.add(&samples));
        if self.interval.samples.origins.is_empty() {
            self.interval.samples = samples;
        } else {
            self.interval.add(&samples);
        }
    }

    /// Moves the interval's end on by one. Ends keep to their grid, so that they do not drift, unless we were held up
    /// for a whole interval.
    pub fn prolong(&mut self) {
        let (now, on_grid) = (Instant::now(), self.interval.ends + self.length);
        self.interval.ends = if on_grid > now { on_grid } else { now + self.length };
    }

    /// Begins the next interval, and returns the one that has ended.
    pub fn turn(&mut self) -> Open {
        self.prolong();
        let next = Open { ends: self.interval.ends, ..Open::new(self.length) };
        std::mem::replace(&mut self.interval, next)
    }
}
