//! One of the two profiles: what each function weighs in it, and how far that weight can be trusted.

use foldhash::HashSet;

use super::Measure;
use crate::profile::{Label, LabelValue, NameId, Profile, Sample};
use crate::view::stacks::{Costs, Stacks, holding};

const RUN: &str = "stackslice.run";

/// Lets a profile's samples be told from those of the other runs that it will be merged with.
pub fn mark_run(profile: &mut Profile, run: usize) {
    let label = Label { key: RUN.into(), value: LabelValue::Number(run as i64) };
    profile.label_sets.iter_mut().for_each(|labels| labels.insert(0, label.clone()));
}

pub struct Side<'a> {
    pub stacks: Stacks<'a>,
    pub weights: Costs<f64>,
    /// Of each sample's weight. Divided by the weights, they give the weight of a typical sample.
    pub squares: Costs<f64>,
    /// Pearson's chi-squared of each function's share over the runs. Sampling alone gives about one less than their number.
    pub scatter: Costs<f64>,
    pub runs: usize,
    /// By stack.
    is_set_aside: Vec<bool>,
}

fn weight(profile: &Profile, sample: &Sample) -> f64 {
    sample.values[profile.default_sample_type] as f64
}

/// How many samples of the shown column were added up to make this one.
fn count(profile: &Profile, sample: &Sample) -> f64 {
    let (types, column) = (&profile.sample_types, profile.default_sample_type);
    let periods = |column: usize| (sample.values[column] as f64 / profile.period as f64).ceil();
    let count = if types[0].name == "samples" && column != 0 {
        // That column counts the samples of all events together. A clock's can be told by their weight.
        let is_clock = |&other: &usize| types[other].name == "cpu" && types[other] == profile.period_type;
        let (all, clock) = (sample.values[0] as f64, (1..types.len()).find(is_clock).filter(|_| profile.period > 0));
        let others = (1..types.len()).filter(|&other| Some(other) != clock && sample.values[other] > 0).count();
        match clock {
            Some(clock) if clock == column && others > 0 => periods(clock).min(all),
            Some(clock) if clock == column => all,
            _ => (all - clock.map_or(0.0, periods)) / others.max(1) as f64,
        }
    } else if types[column].unit == profile.period_type.unit && profile.period > 1 && types[column].name != "samples" {
        periods(column)
    } else if types[column].unit == "count" {
        f64::INFINITY
    } else {
        types.iter().position(|kind| kind.unit == "count").map_or(1.0, |counted| sample.values[counted] as f64)
    };
    count.min(weight(profile, sample)).max(1.0)
}

impl<'a> Side<'a> {
    pub fn new(profile: &'a Profile) -> Self {
        let mean = |sample: &Sample| weight(profile, sample) / count(profile, sample);
        let means = || profile.samples.iter().map(mean).filter(|&mean| mean > 0.0);
        // Samples of one stack are known only by their sum. Where weights differ, as those of waits do, take them to be
        // spread exponentially about their mean, which doubles their squares.
        let is_even = means().fold(0.0, f64::max) <= 2.0 * means().fold(f64::INFINITY, f64::min);
        let spread = if is_even { 1.0 } else { 2.0 };
        let stacks = Stacks::new(profile);
        let weights = stacks.costs(|sample| weight(profile, sample));
        let squares = stacks.costs(|sample| spread * mean(sample) * weight(profile, sample));
        let (scatter, runs) = scatter(&stacks, &weights, squares.whole / weights.whole);
        Self { stacks, weights, squares, scatter, runs, is_set_aside: vec![false; profile.stacks.len() + 1] }
    }

    pub fn typical_weight(&self) -> f64 {
        self.squares.whole / self.weights.whole
    }

    pub fn baseline(&self) -> Costs<f64> {
        let profile = self.stacks.profile;
        self.stacks.costs(|sample| if self.is_set_aside[sample.stack.index()] { 0.0 } else { weight(profile, sample) })
    }

    pub fn set_aside(&mut self, name: NameId, measure: Measure) {
        let Stacks { profile, names, .. } = &self.stacks;
        let holds = holding(profile, names, |other| other == name);
        for stack in profile.samples.iter().map(|sample| sample.stack) {
            self.is_set_aside[stack.index()] |= match measure {
                Measure::Own => self.stacks.innermost(stack) == Some(name),
                Measure::Total => holds[stack.index()],
            };
        }
    }
}

/// Also counts the runs that have samples.
fn scatter(stacks: &Stacks, weights: &Costs<f64>, typical_weight: f64) -> (Costs<f64>, usize) {
    let profile = stacks.profile;
    let run_of = |labels: &Vec<Label>| labels.iter().find(|label| &*label.key == RUN).map(|label| label.value.clone());
    let run_of: Vec<_> = profile.label_sets.iter().map(run_of).collect();
    let sampled = profile.samples.iter().filter(|sample| weight(profile, sample) > 0.0);
    let runs: HashSet<_> = sampled.map(|sample| &run_of[sample.labels as usize]).collect();
    let zeros = vec![0.0; stacks.names.len()];
    let mut scatter = Costs { whole: 0.0, own: zeros.clone(), total: zeros };
    for &run in runs.iter().filter(|_| runs.len() > 1) {
        let found =
            stacks.costs(|sample| if run_of[sample.labels as usize] == *run { weight(profile, sample) } else { 0.0 });
        let add = |sums: &mut [f64], in_run: &[f64], in_all: &[f64]| {
            for ((sum, in_run), in_all) in sums.iter_mut().zip(in_run).zip(in_all) {
                let share = in_all / weights.whole;
                let variance = typical_weight * found.whole * share * (1.0 - share);
                *sum += if variance > 0.0 { (in_run - share * found.whole).powi(2) / variance } else { 0.0 };
            }
        };
        add(&mut scatter.own, &found.own, &weights.own);
        add(&mut scatter.total, &found.total, &weights.total);
    }
    (scatter, runs.len())
}
