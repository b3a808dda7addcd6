//! Bounds the memory that unwind tables take together. Those of a mapped file stay for as long as its process lives,
//! and a process can map any number of files that claim to have large ones.

use std::sync::atomic::{AtomicUsize, Ordering};

use super::Unusable;

const TOTAL: usize = 3 << 30;
/// The rest is left for ordinary programs, so that a few huge files cannot crowd them out.
const FOR_LARGE: usize = 2 << 30;
const LARGE: usize = 4 << 20;

static IN_USE: AtomicUsize = AtomicUsize::new(0);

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
        let limit = if bytes > LARGE { FOR_LARGE } else { TOTAL };
        let add = |used: usize| used.checked_add(bytes).filter(|&sum| sum <= limit);
        of.try_update(Ordering::Relaxed, Ordering::Relaxed, add).map_err(|_| Unusable::NoRoom)?;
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
        assert_eq!((large.len(), small.len()), (8, 256));
        drop((large, small));
        assert_eq!(fill(256 << 20).len(), 8);
    }
}
