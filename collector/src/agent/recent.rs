//! The latest intervals, kept as the pprof that they were written as and decoded only when somebody asks.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Mutex;
use std::time::Duration;

use bytes::{Buf, Bytes};
use flate2::bufread::GzDecoder;

use super::request::Narrowing;
use crate::import::{self, ImportError, Merger};
use crate::mutex::lock;
use crate::profile::{Label, LabelValue, Profile};
use crate::source::Input;

const MAX_INTERVALS: usize = 60;
/// The newest interval stays whatever its size.
const MAX_BYTES: usize = 4 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Interval {
    /// Since the Unix epoch.
    pub start: Duration,
    pub duration: Duration,
    pub samples: u64,
}

#[derive(Default)]
pub struct Recent {
    kept: Mutex<VecDeque<(Interval, Bytes)>>,
    /// A decoded profile is many times larger, so requests take turns.
    decoding: Mutex<()>,
}

impl Recent {
    pub(super) fn keep(&self, profile: &Profile, pprof: Bytes) {
        let samples = profile.samples.iter().map(|sample| sample.values[0]).sum();
        let mut kept = lock(&self.kept);
        kept.push_back((Interval { start: profile.start, duration: profile.duration, samples }, pprof));
        while kept.len() > MAX_INTERVALS
            || kept.len() > 1 && kept.iter().map(|(_, pprof)| pprof.len()).sum::<usize>() > MAX_BYTES
        {
            kept.pop_front();
        }
    }

    /// The oldest first.
    pub fn intervals(&self) -> Vec<Interval> {
        lock(&self.kept).iter().map(|&(interval, _)| interval).collect()
    }

    pub fn bytes(&self) -> usize {
        lock(&self.kept).iter().map(|(_, pprof)| pprof.len()).sum()
    }

    /// The sum of the intervals that start within `span`, if there are any. It takes a while.
    pub fn profile(&self, span: Range<Duration>, narrowing: &Narrowing) -> Result<Option<Profile>, ImportError> {
        let _turn = lock(&self.decoding);
        let chosen: Vec<_> =
            lock(&self.kept).iter().filter(|(interval, _)| span.contains(&interval.start)).cloned().collect();
        let mut merger = None::<Merger>;
        for (_, pprof) in chosen {
            let whole = import::read(Input::new(GzDecoder::new(pprof.reader()))?)?;
            let is_wanted: Vec<_> = whole.label_sets.iter().map(|labels| admits(narrowing, labels)).collect();
            let wanted = whole.samples.iter().filter(|sample| is_wanted[sample.labels as usize]);
            merger.get_or_insert_default().add(if is_wanted.contains(&false) {
                whole.select(wanted)
            } else {
                whole
            })?;
        }
        Ok(merger.map(Merger::finish))
    }
}

fn admits(narrowing: &Narrowing, labels: &[Label]) -> bool {
    let (mut pid, mut texts) = (0, super::labels::Labels::new());
    for Label { key, value } in labels {
        match value {
            LabelValue::Text(text) => drop(texts.insert(key.clone(), text.clone())),
            &LabelValue::Number(number) if &**key == "pid" => pid = number.try_into().unwrap_or(0),
            LabelValue::Number(_) => {}
        }
    }
    narrowing.admits(pid, &texts)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::export::Format;
    use crate::profile::{Sample, StackId, ValueType};

    const ALWAYS: Range<Duration> = Duration::ZERO..Duration::MAX;

    /// Process 1 of `web` has one sample, and process 2 of `db` has ten.
    fn interval(start: u64) -> Profile {
        let labels = |(pid, unit): (i64, &str)| {
            let pairs = [("pid", LabelValue::Number(pid)), ("unit", LabelValue::Text(unit.into()))];
            pairs.map(|(key, value)| Label { key: key.into(), value }).into()
        };
        let sample = |(labels, count)| Sample { stack: StackId::EMPTY, labels, values: vec![count].into() };
        Profile {
            sample_types: vec![ValueType { name: "samples".into(), unit: "count".into() }],
            label_sets: [(1, "web"), (2, "db")].map(labels).into(),
            samples: [(0, 1), (1, 10)].map(sample).into(),
            start: Duration::from_secs(start),
            duration: Duration::from_secs(1),
            ..Profile::default()
        }
    }

    #[test]
    fn a_span_adds_up_its_intervals_and_is_narrowed() {
        let recent = Recent::default();
        for profile in (1..=4).map(interval) {
            let mut pprof = Vec::new();
            Format::Pprof.write(&profile, &mut pprof).unwrap();
            recent.keep(&profile, pprof.into());
        }
        let total = |span, narrowing: &Narrowing| {
            let profile = recent.profile(span, narrowing).unwrap()?;
            Some(profile.samples.iter().map(|sample| sample.values[0]).sum::<u64>())
        };
        let (mut by_unit, mut by_pid) = (Narrowing::default(), Narrowing::default());
        assert_eq!(total(Duration::from_secs(2)..Duration::from_secs(4), &by_unit), Some(22));
        assert_eq!(total(Duration::from_secs(5)..Duration::MAX, &by_unit), None);
        by_unit.add("unit", "w*");
        by_pid.pids.push(2);
        assert_eq!([total(ALWAYS, &by_unit), total(ALWAYS, &by_pid)], [Some(4), Some(40)]);
        by_pid.add("unit", "web");
        assert_eq!(total(ALWAYS, &by_pid), Some(0));
    }

    #[test]
    fn the_oldest_make_way_and_the_newest_always_stays() {
        let recent = Recent::default();
        let starts = || recent.intervals().iter().map(|interval| interval.start.as_secs()).collect::<Vec<_>>();
        (0..100).for_each(|start| recent.keep(&interval(start), vec![0].into()));
        assert_eq!(starts(), Vec::from_iter(40..100));
        (100..105).for_each(|start| recent.keep(&interval(start), vec![0; MAX_BYTES / 2].into()));
        assert_eq!(starts(), [103, 104]);
        recent.keep(&interval(105), vec![0; 2 * MAX_BYTES].into());
        assert_eq!((starts(), recent.intervals()[0].samples), (vec![105], 11));
    }
}
