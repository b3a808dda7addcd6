//! Counts of the samples that reached a collector.

use std::collections::BTreeMap;

use crate::unwind::EndReason;

#[derive(Clone, Debug, Default)]
pub struct Tally {
    /// The samples in the profile, by how their stacks end.
    pub by_end: BTreeMap<EndReason, u64>,
    /// Samples left out because the profile had reached its limit.
    pub no_room: u64,
    pub stack_bytes: u64,
    /// The kernel paused sampling at some point.
    pub throttled: bool,
}

impl Tally {
    pub fn samples(&self) -> u64 {
        self.by_end.values().sum()
    }

    pub fn ending(&self, end: EndReason) -> u64 {
        self.by_end.get(&end).copied().unwrap_or(0)
    }

    pub fn incomplete(&self) -> impl Iterator<Item = (EndReason, u64)> {
        self.by_end.iter().map(|(&end, &count)| (end, count)).filter(|&(end, _)| !reaches_root(end))
    }

    pub fn absorb(&mut self, other: &Self) {
        other.by_end.iter().for_each(|(&end, count)| *self.by_end.entry(end).or_default() += count);
        self.no_room += other.no_room;
        self.stack_bytes += other.stack_bytes;
        self.throttled |= other.throttled;
    }
}

pub(super) fn reaches_root(end: EndReason) -> bool {
    matches!(end, EndReason::Complete | EndReason::CompleteGuessed | EndReason::CompleteInferred)
}
