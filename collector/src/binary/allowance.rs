//! Bounds the memory that tables and headers take together. Those of a mapped file stay for as long as its process
//! lives, and a process can map any number of files that claim to have large ones.

use std::sync::atomic::{AtomicUsize, Ordering};

use super::Unusable;
use crate::memory_budget::{self, TABLES};

static IN_USE: AtomicUsize = AtomicUsize::new(0);

/// One file's part, which it gives back when it is dropped.
#[derive(Debug)]
pub struct Allowance {
    pub bytes: usize,
    of: &'static AtomicUsize,
}

impl Allowance {
    pub fn take(bytes: usize) -> Result<Self, Unusable> {
        Self::take_from(&IN_USE, bytes)
    }

    fn take_from(of: &'static AtomicUsize, bytes: usize) -> Result<Self, Unusable> {
        let mut allowance = Self { bytes: 0, of };
        allowance.grow(bytes as u64).map(|()| allowance)
    }

    /// A file must leave as much free as it takes. That keeps room for smaller files, and for the copies that are made
    /// while a table is read.
    pub fn grow(&mut self, more: u64) -> Result<(), Unusable> {
        let more = usize::try_from(more).unwrap_or(usize::MAX);
        let add = |used: usize| {
            let used = used.checked_add(more)?;
            let free = memory_budget::under_pressure(TABLES.most().checked_sub(used)?);
            (more == 0 || self.bytes + more <= free).then_some(used)
        };
        if self.of.try_update(Ordering::Relaxed, Ordering::Relaxed, add).is_err() {
            TABLES.hit();
            return Err(Unusable::NoRoom);
        }
        self.bytes += more;
        Ok(())
    }
}

impl Drop for Allowance {
    fn drop(&mut self) {
        self.of.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_tables_run_out_before_small_ones_and_room_comes_back() {
        static USED: AtomicUsize = AtomicUsize::new(0);
        let fill = |bytes| Vec::from_iter(std::iter::from_fn(|| Allowance::take_from(&USED, bytes).ok()));
        let large = fill(256 << 20);
        let small = fill(4 << 20);
        assert_eq!((large.len(), small.len()), (11, 63));
        drop((large, small));
        assert_eq!(fill(256 << 20).len(), 11);
    }
}
