//! Opens each mapped file as soon as it is reported, off the threads that drain the rings.

use std::io;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, OnceLock};

use super::descriptors::Shares;
use super::locate::{Locator, Wanted};
use super::moved_code::Comparer;
use super::notes::Notes;
use super::procfs::Region;
use super::workers::Pool;
use super::{LiveError, lock, procfs};
use crate::event::{MappedFile, OpenFailure, Pid};

/// Who mapped something, and when.
#[derive(Clone, Copy)]
pub struct Mapper {
    pub pid: Pid,
    pub tid: Pid,
    pub parent: Option<Pid>,
    pub time: u64,
}

pub struct Opener {
    shared: Arc<Shared>,
    pool: Pool,
}

/// What the jobs work with.
#[derive(Default)]
struct Shared {
    locator: Locator,
    shares: Mutex<Shares>,
    comparer: Comparer,
}

impl Shared {
    /// Sets the file's `opened`. A job that was stuck runs twice, and the first outcome stands.
    fn open(&self, file: &Arc<MappedFile>, wanted: &Wanted, pid: Pid) {
        if file.opened.get().is_none() {
            let outcome = self.locator.open(file, wanted).and_then(|open| {
                let user = procfs::owner_of(pid);
                let has_room = lock(&self.shares).add(&open, file, user);
                if has_room { Ok(open) } else { Err(OpenFailure::Io(io::ErrorKind::QuotaExceeded)) }
            });
            let _ = file.opened.set(outcome);
        }
    }
}

fn describe(region: Region, Mapper { tid, parent, time, .. }: Mapper) -> (MappedFile, Wanted) {
    let inode = (region.inode.number != 0).then_some(region.inode);
    let mut file = MappedFile { path: region.path, inode, ..MappedFile::default() };
    file.opening = !file.is_anonymous();
    (file, Wanted { range: (region.start, region.end), tid, parent, time })
}

impl Opener {
    pub fn start(notes: Notes) -> Result<Self, LiveError> {
        Ok(Self { shared: Arc::default(), pool: Pool::start("open", notes)? })
    }

    /// Returns at once. The file's `opened` is set within a bounded time of the next [`Self::begin`].
    pub fn request(&self, region: Region, mapper: Mapper) -> Arc<MappedFile> {
        let (file, wanted) = describe(region, mapper);
        let file = Arc::new(file);
        if file.opening {
            let (shared, unopened) = (self.shared.clone(), file.clone());
            if !self.pool.add(mapper.pid, move || shared.open(&unopened, &wanted, mapper.pid)) {
                let _ = file.opened.set(Err(OpenFailure::Stalled));
            }
        }
        file
    }

    /// The same for anonymous memory that may hold a file's code, and its `copies`.
    pub fn request_copies(&self, region: Region, mapper: Mapper) -> Arc<MappedFile> {
        let (range, copies) = (region.range(), Arc::new(OnceLock::new()));
        let (shared, outcome) = (self.shared.clone(), copies.clone());
        let compare = move || {
            let open = |region| {
                let (file, wanted) = describe(region, mapper);
                let file = Arc::new(file);
                shared.open(&file, &wanted, mapper.pid);
                file
            };
            if outcome.get().is_none() {
                let _ = outcome.set(shared.comparer.find_copies([mapper.tid, mapper.pid], &range, open));
            }
        };
        if !self.pool.add(mapper.pid, compare) {
            let _ = copies.set(Vec::new());
        }
        Arc::new(MappedFile { copies: Some(copies), ..describe(region, mapper).0 })
    }

    /// Starts on the requests so far.
    pub fn begin(&self) {
        self.pool.begin();
    }

    /// When a file was last mapped that was not open already.
    pub fn last_novelty(&self) -> u64 {
        self.shared.locator.last_novelty.load(Ordering::Relaxed)
    }

    pub fn release_unused(&self) {
        self.shared.locator.release_unused();
    }
}
