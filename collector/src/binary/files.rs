//! The cache of binaries, shared by all threads.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, PoisonError, RwLock};
use std::time::{Duration, Instant};

use super::{Binary, DebugSearch, Unusable, open, watchdog};
use crate::event::{BuildId, FileStamp, MappedFile, OpenFile, Waiting, WouldWait};

/// Past either bound, the binaries that nobody holds are dropped, the least recently used first.
const MAX_FILES: usize = 512;
const MAX_BYTES: usize = 128 << 20;
/// An open file pins its disk space after it is deleted, so one that nobody uses is let go even within the bounds.
const MAX_IDLE: Duration = Duration::from_secs(600);
/// How long a failure that may pass is remembered.
const RETRY_AFTER: Duration = Duration::from_secs(30);

pub struct Files {
    search: Arc<DebugSearch>,
    /// Never held during I/O.
    slots: RwLock<HashMap<Key, Arc<Slot>, foldhash::fast::RandomState>>,
    started: Instant,
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Key {
    Opened(FileStamp),
    Path(PathBuf, Option<BuildId>),
}

#[derive(Default)]
struct Slot {
    outcome: OnceLock<Result<Arc<Binary>, Unusable>>,
    /// In milliseconds since the cache was made. A failure keeps the time at which it happened.
    used: AtomicU64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CacheSize {
    pub files: usize,
    pub bytes: usize,
}

impl Slot {
    fn binary(&self) -> Option<&Arc<Binary>> {
        self.outcome.get()?.as_ref().ok()
    }

    fn bytes(&self) -> usize {
        self.binary().map_or(0, |binary| binary.bytes_in_memory())
    }

    fn idle(&self, now: u64) -> Duration {
        Duration::from_millis(now.saturating_sub(self.used.load(Ordering::Relaxed)))
    }

    fn is_due_for_retry(&self, now: u64) -> bool {
        matches!(self.outcome.get(), Some(Err(Unusable::Stalled | Unusable::Io(_)))) && self.idle(now) > RETRY_AFTER
    }
}

impl Files {
    pub fn new(search: DebugSearch) -> Self {
        Self { search: Arc::new(search), slots: RwLock::default(), started: Instant::now() }
    }

    pub fn search(&self) -> &Arc<DebugSearch> {
        &self.search
    }

    /// The binary behind a mapping, with its unwind tables in memory.
    pub fn binary(&self, file: &MappedFile, waiting: Waiting) -> Result<Result<Arc<Binary>, Unusable>, WouldWait> {
        if file.is_anonymous() {
            return Ok(Err(Unusable::Anonymous));
        }
        let opened = match (file.opened.get(), file.opening, waiting) {
            (None, true, Waiting::Forbidden) => return Err(WouldWait),
            (None, true, Waiting::Allowed) => Some(file.opened.wait()),
            (opened, ..) => opened,
        };
        let (key, opened) = match opened {
            Some(Ok(open)) => (Key::Opened(open.stamp), Some(open)),
            Some(Err(failure)) => return Ok(Err((*failure).into())),
            None => (Key::Path(file.path.clone(), file.build_id.clone()), None),
        };
        let outcome = match self.cached(&key) {
            Some(outcome) => outcome,
            None if waiting == Waiting::Forbidden => return Err(WouldWait),
            None => self.load(key, file.path.clone(), opened.cloned()),
        };
        Ok(outcome.and_then(|binary| match &file.build_id {
            Some(wanted) if !binary.build_id.as_ref().is_some_and(|found| same_build(wanted, found)) => {
                Err(Unusable::OtherBuild)
            }
            _ => Ok(binary),
        }))
    }

    pub fn size(&self) -> CacheSize {
        let slots = self.slots.read().unwrap_or_else(PoisonError::into_inner);
        CacheSize { files: slots.len(), bytes: slots.values().map(|slot| slot.bytes()).sum() }
    }

    /// Drops what nobody holds, if it has long been idle or the cache is over its bounds. Each load does so too.
    pub fn trim(&self) {
        let now = self.now();
        let mut slots = self.slots.write().unwrap_or_else(PoisonError::into_inner);
        let mut bytes: usize = slots.values().map(|slot| slot.bytes()).sum();
        let mut spare = Vec::new();
        for (key, slot) in slots.iter() {
            if Arc::strong_count(slot) > 1 || slot.binary().is_some_and(|binary| Arc::strong_count(binary) > 1) {
                slot.used.store(now, Ordering::Relaxed);
            } else {
                spare.push((slot.idle(now), key.clone()));
            }
        }
        spare.sort_unstable_by_key(|(idle, _)| *idle);
        let mut evicted = Vec::new();
        while let Some((_, key)) =
            spare.pop_if(|(idle, _)| *idle > MAX_IDLE || slots.len() > MAX_FILES || bytes > MAX_BYTES)
        {
            evicted.extend(slots.remove(&key).inspect(|slot| bytes = bytes.saturating_sub(slot.bytes())));
        }
        // Closing a file is I/O too, so the lock goes first.
        drop(slots);
    }

    fn cached(&self, key: &Key) -> Option<Result<Arc<Binary>, Unusable>> {
        let now = self.now();
        let slots = self.slots.read().unwrap_or_else(PoisonError::into_inner);
        let slot = slots.get(key).filter(|slot| !slot.is_due_for_retry(now))?;
        if slot.binary().is_some() {
            slot.used.store(now, Ordering::Relaxed);
        }
        slot.outcome.get().cloned()
    }

    fn load(&self, key: Key, path: PathBuf, opened: Option<Arc<OpenFile>>) -> Result<Arc<Binary>, Unusable> {
        let slot = {
            let mut slots = self.slots.write().unwrap_or_else(PoisonError::into_inner);
            let slot = slots.entry(key).or_default();
            if slot.is_due_for_retry(self.now()) {
                *slot = Arc::default();
            }
            slot.clone()
        };
        let outcome = slot.outcome.get_or_init(|| {
            let search = self.search.clone();
            let outcome = watchdog::watch(opened.as_ref().map(|open| open.stamp.device), move || {
                let open = match opened {
                    Some(open) => open,
                    None if path.is_absolute() => open::regular_file(None, &path)?,
                    None => return Err(Unusable::Io(std::io::ErrorKind::NotFound)),
                };
                Binary::load(path, open.into(), &search).map(Arc::new)
            });
            slot.used.store(self.now(), Ordering::Relaxed);
            outcome.flatten()
        });
        self.trim();
        outcome.clone()
    }

    fn now(&self) -> u64 {
        self.started.elapsed().as_millis() as u64
    }
}

/// Older perf records give every build id as 20 bytes, cut or padded with zeros.
fn same_build(recorded: &BuildId, found: &BuildId) -> bool {
    let fitted = || found.0.iter().copied().chain(std::iter::repeat(0)).take(20);
    recorded == found || recorded.0.iter().copied().eq(fitted())
}
