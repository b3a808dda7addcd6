//! Notices anonymous memory that is mapped over a file's code, as programs do to put their code on huge pages.
//!
//! The address alone proves nothing: perf reports no `munmap`, and a JIT may get the place of a library that was closed.
//! So the memory counts as the file only where [`Comparer`] finds the file's bytes in it.

mod compare;

use std::ops::Range;
use std::sync::Arc;

pub use compare::Comparer;

use crate::address::RunAddress;
use crate::event::Mapping;

/// Of more mappings than this, the largest are remembered.
const MAX_PLACES: usize = 64;
/// A JIT in a closed library's place may change its protection without end.
const MAX_COMPARISONS: u32 = 1024;
/// In nanoseconds. A comparison is over well within this time.
const RECENT: u64 = 2_000_000_000;

/// Where one process has had the code of files. It does no I/O.
#[derive(Default)]
pub struct FileCode {
    /// Shared with the parent after a fork, until either maps a file.
    places: Arc<Vec<Range<RunAddress>>>,
    comparisons: u32,
    /// The mapping that was last to be compared, and its time.
    latest: Option<(Mapping, u64)>,
}

impl FileCode {
    /// What a child process starts with.
    pub fn fork(&self) -> Self {
        Self { places: self.places.clone(), ..Self::default() }
    }

    pub fn add(&mut self, new: Range<RunAddress>) {
        if self.places.iter().any(|place| covers(place, &new)) {
            return;
        }
        let size = |place: &Range<RunAddress>| place.end.0.saturating_sub(place.start.0);
        let places = Arc::make_mut(&mut self.places);
        if places.len() < MAX_PLACES {
            places.push(new);
        } else if let Some(smallest) = places.iter_mut().min_by_key(|place| size(place))
            && size(smallest) < size(&new)
        {
            *smallest = new;
        }
    }

    /// Whether new anonymous code is worth a comparison.
    pub fn may_have_moved_to(&self, new: &Range<RunAddress>) -> bool {
        self.comparisons < MAX_COMPARISONS && self.places.iter().any(|place| !overlap(place, new).is_empty())
    }

    /// An earlier comparison that has not ended by now would see the bytes of this mapping, so it is called off.
    pub fn note_comparison(&mut self, new: &Mapping, time: u64) {
        self.comparisons += 1;
        if let Some((old, _)) = self.latest.replace((new.clone(), time))
            && covers(&(new.start..new.end), &(old.start..old.end))
            && let Some(copies) = &old.file.copies
        {
            let _ = copies.set(Vec::new());
        }
    }

    /// Whether a child that is forked at this time may inherit moved code that cannot be compared in its parent. The
    /// parent of a daemon ends at once.
    pub fn is_in_doubt(&self, time: u64) -> bool {
        let is_open = |(mapping, since): &(Mapping, u64)| {
            mapping.file.known_copies().is_empty() && time.saturating_sub(*since) < RECENT
        };
        self.latest.as_ref().is_some_and(is_open)
    }
}

fn covers(outer: &Range<RunAddress>, inner: &Range<RunAddress>) -> bool {
    outer.start <= inner.start && inner.end <= outer.end
}

/// It is empty if they have no address in common.
fn overlap(one: &Range<RunAddress>, other: &Range<RunAddress>) -> Range<RunAddress> {
    one.start.max(other.start)..one.end.min(other.end)
}
