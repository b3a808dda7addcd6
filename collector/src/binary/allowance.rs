//! Bounds the memory that unwind tables take together. Those of a mapped file stay for as long as its process lives,
//! and a process can map any number of files that claim to have large ones.

use std::sync::atomic::{AtomicUsize, Ordering};

use super::Unusable;
use crate::memory_budget::TABLES;

/// Larger tables must leave a sixth of the bound to ordinary programs, so that a few huge files cannot crowd them out.
const LARGE: usize = 4 << 20;

static IN_USE: AtomicUsize = AtomicUsize::new(0);

fn limit_for(bytes: usize) -> usize {
    let bound = TABLES.get();
    if bytes > LARGE { bound - bound / 6 } else { bound }
}

fn no_room() -> Unusable {
    TABLES.hit();
    Unusable::NoRoom
}

/// One binary's part, which it gives back when it is dropped.
pub struct Allowance {
    pub bytes: usize,
    of: &'static AtomicUsize,
}

impl Allowance {
    pub fn take(bytes: usize) -> Result<Self, Unusable> {
        Self::take_from(&IN_USE, bytes)
    }

    fn take_from(of: &'static AtomicUsize, bytes: usize) -> Result<Self, Unusable> {
        let limit = limit_for(bytes);
        let add = |used: usize| used.checked_add(bytes).filter(|&sum| sum <= limit);
        of.try_update(Ordering::Relaxed, Ordering::Relaxed, add).map_err(|_| no_room())?;
        Ok(Self { bytes, of })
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
        let small = fill(LARGE);
        assert_eq!((large.len(), small.len()), (10, 128));
        drop((large, small));
        assert_eq!(fill(256 << 20).len(), 10);
    }
}
