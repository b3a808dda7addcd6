//! Compares two profiles, function by function.
//!
//! Shares alone mislead: when one function gets faster, the share of every other grows. So the samples of the function
//! with the clearest change are set aside, again and again, until the rest agree. That rest is the baseline against
//! which all functions are measured.

mod side;
mod significance;
mod unnamed;

use std::sync::Arc;

use foldhash::HashMap;

use self::side::Side;
pub use self::side::mark_run;
use self::significance::{Counts, threshold};
pub use self::unnamed::name_alike;
use super::stacks::Costs;
use crate::profile::{NameId, Profile};

/// Each round reads both trees of stacks. Changes beyond these are small, and stay in the baseline.
const MAX_SET_ASIDE: usize = 16;
/// The least share of each profile that the baseline keeps.
const MIN_BASELINE: f64 = 0.05;
/// A function with fewer samples in both profiles together is not tested, and so does not raise the bar for the others.
const MIN_SAMPLES: f64 = 10.0;
/// A score within this part of the best explains the profiles about as well.
const NEAR_BEST: f64 = 0.8;

pub struct Comparison {
    /// Those that changed come first, and within each group the largest.
    pub functions: Vec<FunctionChange>,
    /// About the least growth that would stand out, in a function that holds half of the profile.
    pub resolution: f64,
    /// How many runs each profile holds.
    pub runs: [usize; 2],
}

pub struct FunctionChange {
    /// As in the profiles, so not yet safe to print.
    pub name: Arc<str>,
    pub own: Change,
    pub total: Change,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Change {
    /// Of each profile, before and after; from 0 to 1.
    pub shares: [f64; 2],
    /// Against the baseline: 0.2 is a fifth more. Infinite for a new function.
    pub growth: f64,
    /// The growth that chance could give. Infinite when there are too few samples to say.
    pub noise: f64,
    pub is_real: bool,
}

impl FunctionChange {
    pub fn is_real(&self) -> bool {
        self.own.is_real || self.total.is_real
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Measure {
    Own,
    Total,
}

/// A function's self or total weight, with its name's id in each profile that has it.
#[derive(Clone, Copy)]
struct Subject {
    ids: [Option<NameId>; 2],
    measure: Measure,
}

impl Subject {
    fn of(self, costs: [&Costs<f64>; 2]) -> [f64; 2] {
        [0, 1].map(|side| {
            let weights = if self.measure == Measure::Own { &costs[side].own } else { &costs[side].total };
            self.ids[side].map_or(0.0, |id| weights[id as usize])
        })
    }
}

struct Pair<'a>([Side<'a>; 2]);

impl Pair<'_> {
    fn weights(&self, subject: Subject) -> [f64; 2] {
        subject.of(self.0.each_ref().map(|side| &side.weights))
    }

    /// Weights as numbers of samples. They count for fewer if a function's samples are heavier than is typical, or if
    /// its share differs between runs by more than sampling explains.
    fn counts(&self, subject: Subject, part: [f64; 2], rest: [f64; 2]) -> Counts {
        let typical = self.0.each_ref().map(Side::typical_weight);
        let (weights, squares) = (self.weights(subject), subject.of(self.0.each_ref().map(|side| &side.squares)));
        // `max` passes over the quotient for a profile that lacks the function.
        let excess = (0..2).map(|side| squares[side] / weights[side] / typical[side]).fold(1.0, f64::max);
        let scatter: f64 = subject.of(self.0.each_ref().map(|side| &side.scatter)).iter().sum();
        let repeats: usize = self.0.iter().map(|side| side.runs.saturating_sub(1)).sum();
        let excess = excess.max(scatter / repeats.max(1) as f64);
        let counted = |weights: [f64; 2]| [0, 1].map(|side| weights[side] / typical[side] / excess);
        Counts { part: counted(part), rest: counted(rest) }
    }

    fn is_testable(&self, subject: Subject) -> bool {
        let weights = self.weights(subject);
        self.counts(subject, weights, weights).part.iter().sum::<f64>() >= MIN_SAMPLES
    }

    /// Sets changes aside, and returns the weights of what is left.
    fn find_baseline(&mut self, subjects: &[Subject], threshold: f64) -> [f64; 2] {
        let mut left = self.0.each_ref().map(|side| side.weights.whole);
        for _ in 0..MAX_SET_ASIDE {
            let Some((subject, rest)) = self.clearest_change(subjects, threshold) else { break };
            for (side, id) in self.0.iter_mut().zip(subject.ids) {
                id.inspect(|&id| side.set_aside(id, subject.measure));
            }
            left = rest;
        }
        left
    }

    /// Within the baseline so far. Also gives what would be left without it.
    fn clearest_change(&self, subjects: &[Subject], threshold: f64) -> Option<(Subject, [f64; 2])> {
        let baseline = self.0.each_ref().map(Side::baseline);
        let change = |&subject: &Subject| {
            let part = subject.of(baseline.each_ref());
            let rest = [0, 1].map(|side| (baseline[side].whole - part[side]).max(0.0));
            let leaves_enough = (0..2).all(|side| rest[side] >= MIN_BASELINE * self.0[side].weights.whole);
            let score = self.counts(subject, part, rest).score();
            (leaves_enough && score.abs() > threshold).then_some((subject, rest, score))
        };
        let changes: Vec<_> = subjects.iter().filter_map(change).collect();
        let best = changes.iter().map(|(.., score)| score.abs()).fold(0.0, f64::max);
        // One part got slower, or the other faster? If one stayed the same in amount while the whole did not, the runs
        // did the same work and it is the other that changed. Otherwise, rather raise an alarm than miss one.
        let drift = |[before, after]: [f64; 2]| (after / before).ln().abs();
        let whole_drift = drift(baseline.each_ref().map(|costs| costs.whole));
        let rank =
            |&(_, rest, score): &(Subject, [f64; 2], f64)| (drift(rest) < whole_drift / 2.0, score > 0.0, score.abs());
        let near_best = changes.into_iter().filter(|(.., score)| score.abs() >= NEAR_BEST * best);
        let chosen = near_best.reduce(|chosen, other| if rank(&other) > rank(&chosen) { other } else { chosen });
        chosen.map(|(subject, rest, _)| (subject, rest))
    }

    /// Where a function overlaps the baseline, taking the two as independent overstates the noise.
    fn change(&self, subject: Subject, baseline: [f64; 2], threshold: f64) -> Change {
        let weights = self.weights(subject);
        let counts = self.counts(subject, weights, baseline);
        Change {
            shares: [0, 1].map(|side| weights[side] / self.0[side].weights.whole),
            growth: if weights == [0.0; 2] {
                0.0
            } else {
                (weights[1] / baseline[1]) / (weights[0] / baseline[0]) - 1.0
            },
            noise: (threshold * counts.error()).exp_m1(),
            is_real: self.is_testable(subject) && counts.score().abs() > threshold,
        }
    }
}

/// Compares the shown columns, neither of which may add up to zero.
pub fn compare(before: &Profile, after: &Profile) -> Comparison {
    let mut pair = Pair([before, after].map(Side::new));
    let mut ids: HashMap<Arc<str>, [Option<NameId>; 2]> = HashMap::default();
    for (index, Side { stacks, weights, .. }) in pair.0.iter().enumerate() {
        for (id, _) in (0..).zip(&weights.total).filter(|&(_, &total)| total > 0.0) {
            ids.entry(stacks.names.text(id).into()).or_default()[index] = Some(id);
        }
    }
    let mut named: Vec<_> = ids.into_iter().collect();
    named.sort_unstable();
    let measures = |ids| [Measure::Own, Measure::Total].map(|measure| Subject { ids, measure });
    let mut subjects = Vec::new();
    for [own, total] in named.iter().map(|&(_, ids)| measures(ids)) {
        // A function that calls nothing is one test, not two.
        subjects.push(own);
        subjects.extend((pair.weights(own) != pair.weights(total)).then_some(total));
    }
    subjects.retain(|&subject| pair.is_testable(subject));
    let threshold = threshold(subjects.len());
    // A caller that only one profile has may be just a new name or wrapper for the same work.
    subjects.retain(|subject| subject.measure == Measure::Own || !subject.ids.contains(&None));
    let baseline = pair.find_baseline(&subjects, threshold);

    let change = |(name, ids)| {
        let [own, total] = measures(ids).map(|subject| pair.change(subject, baseline, threshold));
        FunctionChange { name, own, total }
    };
    let mut functions: Vec<_> = named.into_iter().map(change).collect();
    let rank = |function: &FunctionChange| {
        let [own, total] = [function.own, function.total].map(|change| change.shares[0].max(change.shares[1]));
        // The bits of floats that are not negative sort as the floats do.
        std::cmp::Reverse((function.own.is_real, function.total.is_real, own.to_bits(), total.to_bits()))
    };
    functions.sort_by_key(rank);
    let half = pair.0.each_ref().map(|side| side.weights.whole / side.typical_weight() / 2.0);
    let resolution = (threshold * Counts { part: half, rest: half }.error()).exp_m1();
    Comparison { functions, resolution, runs: pair.0.map(|side| side.runs) }
}
