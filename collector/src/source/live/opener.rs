//! Opens each mapped file as soon as it is reported, off the threads that drain the rings.

use std::collections::VecDeque;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Condvar, Mutex};
use std::time::{Duration, Instant};

use super::locate::{Locator, Wanted};
use super::lock;
use super::procfs::Region;
use crate::event::{MappedFile, OpenFailure, Pid};

/// A file system that takes longer than this over one file is given up on.
const STALL: Duration = Duration::from_secs(2);
/// Each stalled file system keeps a thread.
const MAX_STALLED: usize = 32;
const MAX_QUEUE: usize = 1 << 20;

#[derive(Default)]
pub struct Opener {
    locator: Locator,
    state: Mutex<State>,
    work: Condvar,
}

#[derive(Default)]
struct State {
    queue: VecDeque<(Arc<MappedFile>, Wanted)>,
    /// The request being served, and since when.
    current: Option<(Arc<MappedFile>, Instant)>,
    has_thread: bool,
    /// Devices on which a thread is stuck.
    stalled: Vec<(u32, u32)>,
    closed: bool,
}

fn device(file: &MappedFile) -> (u32, u32) {
    file.inode.map_or((0, 0), |inode| (inode.major, inode.minor))
}

impl Opener {
    /// Returns at once. The file's `opened` is set within a bounded time of the next [`Self::begin`].
    pub fn request(self: &Arc<Self>, region: Region, tid: Pid, parent: Option<Pid>, time: u64) -> Arc<MappedFile> {
        let wanted = Wanted { range: (region.start, region.end), tid, parent, time };
        let inode = (region.inode.number != 0).then_some(region.inode);
        let mut file = MappedFile { path: region.path, inode, ..MappedFile::default() };
        file.opening = !file.is_anonymous();
        let file = Arc::new(file);
        if file.opening {
            let mut state = lock(&self.state);
            state.queue.push_back((file.clone(), wanted));
            self.staff(&mut state);
        }
        file
    }

    /// Starts on the requests so far. Waking the thread for each would cost more than serving it.
    pub fn begin(&self) {
        let state = lock(&self.state);
        let must_wake = !state.queue.is_empty() && state.current.is_none();
        drop(state);
        if must_wake {
            self.work.notify_one();
        }
    }

    /// When a file was last mapped that was not open already.
    pub fn last_novelty(&self) -> u64 {
        self.locator.last_novelty.load(Ordering::Relaxed)
    }

    /// Sees that a thread serves the queue, and fails the requests that none will get to.
    fn staff(self: &Arc<Self>, state: &mut State) {
        if !state.has_thread && !state.closed && state.stalled.len() < MAX_STALLED {
            let opener = self.clone();
            state.has_thread = std::thread::Builder::new().name("open".into()).spawn(move || opener.serve()).is_ok();
        }
        let keep = if state.has_thread && !state.closed { MAX_QUEUE.min(state.queue.len()) } else { 0 };
        for (file, _) in state.queue.drain(keep..) {
            file.opened.get_or_init(|| Err(OpenFailure::Stalled));
        }
    }

    fn serve(&self) {
        let mut state = lock(&self.state);
        while !state.closed {
            let Some((file, wanted)) = state.queue.pop_front() else {
                state = self.work.wait(state).unwrap_or_else(|poisoned| poisoned.into_inner());
                continue;
            };
            if state.stalled.contains(&device(&file)) {
                file.opened.get_or_init(|| Err(OpenFailure::Stalled));
                continue;
            }
            state.current = Some((file.clone(), Instant::now()));
            drop(state);
            let outcome = self.locator.open(&file, &wanted);
            state = lock(&self.state);
            if file.opened.set(outcome).is_err() {
                // We were given up on and replaced, but the file system answers again.
                state.stalled.retain(|&stalled| stalled != device(&file));
                return;
            }
            state.current = None;
        }
    }

    /// Gives up on a file that takes too long, so that the others get their turn. Call it often.
    pub fn watch(self: &Arc<Self>) {
        let mut state = lock(&self.state);
        if let Some((file, _)) = state.current.take_if(|(_, since)| since.elapsed() > STALL) {
            file.opened.get_or_init(|| Err(OpenFailure::Stalled));
            state.stalled.push(device(&file));
            state.has_thread = false;
            self.staff(&mut state);
        }
    }

    pub fn release_unused(&self) {
        self.locator.release_unused();
    }

    pub fn close(self: &Arc<Self>) {
        let mut state = lock(&self.state);
        state.closed = true;
        self.staff(&mut state);
        self.work.notify_one();
    }
}
