//! One process's mappings, kept true as new ones overlay old ones.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::address::RunAddress;
use crate::event::{MappedFile, Mapping};

/// Above `vm.max_map_count` on any distribution.
const MAX_MAPPINGS: usize = 1 << 21;

#[derive(Debug)]
pub struct AddressSpace {
    /// Shared with the parent after a fork, until either maps something.
    by_start: Arc<BTreeMap<RunAddress, Mapping>>,
    program: Option<Arc<MappedFile>>,
    epoch: u64,
}

fn fresh_epoch() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

impl Default for AddressSpace {
    fn default() -> Self {
        Self { by_start: Arc::default(), program: None, epoch: fresh_epoch() }
    }
}

impl AddressSpace {
    /// Never zero, and unique to this space. While it stays the same, an address that had a mapping keeps its
    /// file and offset, so whatever was worked out from them can be cached under it.
    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    /// The main program: the first file that was mapped.
    pub fn program(&self) -> Option<&Arc<MappedFile>> {
        self.program.as_ref()
    }

    pub fn find(&self, address: RunAddress) -> Option<&Mapping> {
        let (_, mapping) = self.by_start.range(..=address).next_back()?;
        mapping.contains(address).then_some(mapping)
    }

    pub fn mappings(&self) -> impl Iterator<Item = &Mapping> {
        self.by_start.values()
    }

    /// The copy that a child process starts with.
    pub fn fork(&self) -> Self {
        Self { by_start: self.by_start.clone(), program: self.program.clone(), epoch: fresh_epoch() }
    }

    /// Adds a mapping, which wins over whatever it covers.
    pub fn insert(&mut self, new: Mapping) {
        if new.start >= new.end {
            return;
        }
        if self.program.is_none() && !new.file.is_anonymous() {
            self.program = Some(new.file.clone());
        }
        let by_start = Arc::make_mut(&mut self.by_start);
        while let Some((&start, old)) = by_start.range(..new.end).next_back()
            && old.end > new.start
        {
            // JITs protect their code anew all the time, which changes no address's meaning.
            if !(old.file.is_anonymous() && new.file.is_anonymous()) {
                self.epoch = fresh_epoch();
            }
            let old = old.clone();
            by_start.remove(&start);
            if old.end > new.end {
                let pgoff = old.offset_of(new.end);
                by_start.insert(new.end, Mapping { start: new.end, pgoff, ..old.clone() });
            }
            if old.start < new.start {
                by_start.insert(old.start, Mapping { end: new.start, ..old });
            }
        }
        if by_start.len() < MAX_MAPPINGS {
            by_start.insert(new.start, new);
        }
    }
}
