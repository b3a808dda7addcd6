//! Bounds the memory that tables and headers take together. Those of a mapped file stay for as long as its process
//! lives, and a process can map any number of files that claim to have large ones.

use std::collections::BTreeMap;
use std::sync::Mutex;

use super::Unusable;
use crate::memory_budget::{self, TABLES};
use crate::mutex::lock;

static IN_USE: Mutex<Ledger> = Mutex::new(Ledger::EMPTY);

#[derive(Debug)]
struct Ledger {
    total: usize,
    by_author: BTreeMap<u32, usize>,
}

impl Ledger {
    const EMPTY: Self = Self { total: 0, by_author: BTreeMap::new() };
}

/// One file's part, which it gives back when it is dropped.
#[derive(Debug)]
pub struct Allowance {
    pub bytes: usize,
    /// The file's owner, unless that is a user whom we trust.
    author: Option<u32>,
    ledger: &'static Mutex<Ledger>,
}

impl Allowance {
    pub fn take(author: Option<u32>, bytes: usize) -> Result<Self, Unusable> {
        Self::take_from(&IN_USE, author, bytes)
    }

    fn take_from(ledger: &'static Mutex<Ledger>, author: Option<u32>, bytes: usize) -> Result<Self, Unusable> {
        let mut allowance = Self { bytes: 0, author, ledger };
        allowance.grow(bytes as u64).map(|()| allowance)
    }

    /// A file must leave as much free as it takes, and so must all of one author's files together. That keeps room
    /// for the files of others, and for the copies that are made while a table is read.
    pub fn grow(&mut self, more: u64) -> Result<(), Unusable> {
        if more == 0 {
            return Ok(());
        }
        let more = usize::try_from(more).unwrap_or(usize::MAX);
        let mut ledger = lock(self.ledger);
        let free = memory_budget::under_pressure(TABLES.most().saturating_sub(ledger.total).saturating_sub(more));
        let held = self.author.and_then(|author| ledger.by_author.get(&author).copied()).unwrap_or(self.bytes);
        if held.saturating_add(more) > free {
            TABLES.hit();
            return Err(Unusable::NoRoom);
        }
        self.bytes += more;
        ledger.total += more;
        if let Some(author) = self.author {
            ledger.by_author.insert(author, held + more);
        }
        Ok(())
    }
}

impl Drop for Allowance {
    fn drop(&mut self) {
        let mut ledger = lock(self.ledger);
        ledger.total -= self.bytes;
        if let Some(author) = self.author
            && let Some(held) = ledger.by_author.remove(&author)
            && held > self.bytes
        {
            ledger.by_author.insert(author, held - self.bytes);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fill(ledger: &'static Mutex<Ledger>, author: Option<u32>, mebibytes: usize) -> Vec<Allowance> {
        std::iter::from_fn(|| Allowance::take_from(ledger, author, mebibytes << 20).ok()).collect()
    }

    #[test]
    fn large_tables_run_out_before_small_ones_and_room_comes_back() {
        static USED: Mutex<Ledger> = Mutex::new(Ledger::EMPTY);
        let large = fill(&USED, None, 256);
        let small = fill(&USED, None, 4);
        assert_eq!((large.len(), small.len()), (11, 63));
        drop((large, small));
        assert_eq!(fill(&USED, None, 256).len(), 11);
    }

    #[test]
    fn one_users_files_leave_half_for_the_others() {
        static USED: Mutex<Ledger> = Mutex::new(Ledger::EMPTY);
        let offender = [256, 4].map(|mebibytes| fill(&USED, Some(1000), mebibytes));
        assert_eq!(offender.each_ref().map(Vec::len), [6, 0]);
        assert_eq!(fill(&USED, Some(1001), 256).len(), 3);
        drop(offender);
        assert_eq!(fill(&USED, Some(1000), 256).len(), 6);
    }
}
