//! Tells the kernel of unwanted work once it has been seen, so that it is sampled no more.

use std::time::{Duration, Instant};

use foldhash::HashMap;

use super::labels::{Labeller, Rules, Runner, Verdict};
use crate::aggregate::Aggregate;
use crate::source::live::{Cgroups, Work};

/// What is excluded is no longer seen, and may have ended. So each entry lapses, to be made anew if need be.
pub const LIFETIME: Duration = Duration::from_secs(600);

pub struct Exclusions {
    pub rules: Rules,
    /// What the kernel's table holds, which bounds it. Without a runner, an entry is for a whole cgroup.
    entries: HashMap<Work, (Option<Runner>, Instant)>,
}

impl Exclusions {
    pub fn new(rules: Rules) -> Self {
        Self { rules, entries: HashMap::default() }
    }

    pub fn count(&self) -> usize {
        self.entries.len()
    }

    pub fn learn(&mut self, samples: &Aggregate, labeller: &Labeller, kernel: &mut Cgroups) {
        if self.rules.is_empty() {
            return;
        }
        for source @ (origin, program) in &samples.origins {
            let inode = program.as_ref().and_then(|program| program.inode).map_or(0, |inode| inode.number);
            let of_process = Work::of_process(origin.cgroup, inode, &origin.process);
            let candidates =
                [Some((Work::of_cgroup(origin.cgroup), None)), of_process.zip(Some(Some(Runner::of(source))))];
            let unwanted =
                |(work, runner): &(Work, Option<Runner>)| is_unwanted(&self.rules, labeller, work, runner.as_ref());
            if let Some((work, runner)) = candidates.into_iter().flatten().find(unwanted)
                && kernel.exclude(work)
            {
                self.entries.insert(work, (runner, Instant::now()));
            }
        }
    }

    /// Lets in again what has lapsed, or is wanted now that its pod's labels have changed.
    pub fn review(&mut self, labeller: &Labeller, kernel: &mut Cgroups) {
        let ended = self.entries.extract_if(|work, (runner, since)| {
            since.elapsed() > LIFETIME || !is_unwanted(&self.rules, labeller, work, runner.as_ref())
        });
        ended.for_each(|(work, _)| kernel.admit(work));
    }
}

fn is_unwanted(rules: &Rules, labeller: &Labeller, work: &Work, runner: Option<&Runner>) -> bool {
    labeller.judge(rules, work.cgroup, runner) == Verdict::Unwanted
}
