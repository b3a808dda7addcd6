//! Opens each mapped file as soon as it is reported, off the threads that drain the rings.

use std::io;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use super::descriptors::Shares;
use super::locate::{Locator, Wanted};
use super::notes::Notes;
use super::procfs::Region;
use super::workers::Pool;
use super::{LiveError, lock, procfs};
use crate::event::{MappedFile, OpenFailure, Pid};

pub struct Opener {
    locator: Arc<Locator>,
    shares: Arc<Mutex<Shares>>,
    pool: Pool,
}

impl Opener {
    pub fn start(notes: Notes) -> Result<Self, LiveError> {
        Ok(Self { locator: Arc::default(), shares: Arc::default(), pool: Pool::start("open", notes)? })
    }

    /// Returns at once. The file's `opened` is set within a bounded time of the next [`Self::begin`].
    pub fn request(&self, region: Region, pid: Pid, tid: Pid, parent: Option<Pid>, time: u64) -> Arc<MappedFile> {
        let wanted = Wanted { range: (region.start, region.end), tid, parent, time };
        let inode = (region.inode.number != 0).then_some(region.inode);
        let mut file = MappedFile { path: region.path, inode, ..MappedFile::default() };
        file.opening = !file.is_anonymous();
        let file = Arc::new(file);
        if file.opening {
            let (locator, shares, unopened) = (self.locator.clone(), self.shares.clone(), file.clone());
            let open = move || {
                // A job that was stuck runs twice, and the first outcome stands.
                if unopened.opened.get().is_none() {
                    let outcome = locator.open(&unopened, &wanted).and_then(|open| {
                        let user = procfs::owner_of(pid);
                        let has_room = lock(&shares).add(&open, &unopened, user);
                        if has_room { Ok(open) } else { Err(OpenFailure::Io(io::ErrorKind::QuotaExceeded)) }
                    });
                    let _ = unopened.opened.set(outcome);
                }
            };
            if !self.pool.add(pid, open) {
                let _ = file.opened.set(Err(OpenFailure::Stalled));
            }
        }
        file
    }

    /// Starts on the requests so far.
    pub fn begin(&self) {
        self.pool.begin();
    }

    /// When a file was last mapped that was not open already.
    pub fn last_novelty(&self) -> u64 {
        self.locator.last_novelty.load(Ordering::Relaxed)
    }

    pub fn release_unused(&self) {
        self.locator.release_unused();
    }
}
