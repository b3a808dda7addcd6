//! What to sample, and the bitmap through which the BPF programs know it.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use memmap2::{MmapOptions, MmapRaw};

use super::error::failed;
use super::wire::{self, LAUNCHED_WORD};
use super::{LiveError, procfs};
use crate::event::Pid;

#[derive(Clone, Debug)]
pub enum Target {
    /// A launched command starts with none here, and adds itself through [`TargetSet::admit_launched`].
    Processes {
        pids: Vec<Pid>,
        children: bool,
    },
    /// Some threads alone. Each must belong to one of `of`, unless that is empty.
    Threads {
        tids: Vec<Pid>,
        of: Vec<Pid>,
    },
    /// A cgroup and those below it.
    Cgroup(PathBuf),
    All,
}

impl Target {
    /// The processes that the user named, or whose threads they named. Fails if one is not there.
    pub fn named_processes(&self) -> Result<Vec<Pid>, LiveError> {
        match self {
            Self::Processes { pids, .. } => pids
                .iter()
                .map(|&tid| match procfs::process_of(tid) {
                    None => Err(LiveError::NoSuchProcess(tid)),
                    Some(pid) if pid != tid => Err(LiveError::NotAProcess { tid, pid }),
                    Some(pid) => Ok(pid),
                })
                .collect(),
            Self::Threads { tids, of } => tids
                .iter()
                .map(|&tid| match procfs::process_of(tid) {
                    None => Err(LiveError::NoSuchThread(tid)),
                    Some(pid) if !of.is_empty() && !of.contains(&pid) => Err(LiveError::ForeignThread { tid, pid }),
                    Some(pid) => Ok(pid),
                })
                .collect(),
            Self::Cgroup(_) | Self::All => Ok(Vec::new()),
        }
    }

    pub(super) fn filter(&self) -> u32 {
        match self {
            Self::Processes { .. } => wire::filter::PROCESSES,
            Self::Threads { .. } => wire::filter::THREADS,
            Self::Cgroup(_) | Self::All => wire::filter::NONE,
        }
    }

    pub(super) fn follows_forks(&self) -> bool {
        matches!(self, Self::Processes { children: true, .. })
    }

    /// Marks the target for the BPF programs, and lists the processes that it covers now.
    pub(super) fn mark(&self, set: &TargetSet, cgroup: Option<&Cgroup>) -> Result<Vec<Pid>, LiveError> {
        let mut found = self.named_processes()?;
        match self {
            Self::Processes { children, .. } => {
                found.iter().for_each(|&pid| set.mark(pid));
                if *children && !found.is_empty() {
                    // The second pass finds children that were born before their parent was marked.
                    mark_descendants(&mut found, set);
                    mark_descendants(&mut found, set);
                }
            }
            Self::Threads { tids, .. } => tids.iter().for_each(|&tid| set.mark(tid)),
            Self::Cgroup(_) => found.extend(cgroup.iter().flat_map(|cgroup| procfs::cgroup_members(&cgroup.path))),
            Self::All => found.extend(procfs::processes()),
        }
        let mut seen = HashSet::new();
        found.retain(|&pid| seen.insert(pid));
        Ok(found)
    }
}

fn mark_descendants(found: &mut Vec<Pid>, set: &TargetSet) {
    let mut children: HashMap<Pid, Vec<Pid>> = HashMap::new();
    for (pid, parent) in procfs::processes().filter_map(|pid| Some((pid, procfs::parent_of(pid)?))) {
        children.entry(parent).or_default().push(pid);
    }
    let mut next = 0;
    while let Some(parent) = found.get(next) {
        // Profiling the shell that we were started from should not profile us.
        for pid in children.remove(parent).into_iter().flatten().filter(|&pid| pid != std::process::id()) {
            set.mark(pid);
            found.push(pid);
        }
        next += 1;
    }
}

pub(super) struct Cgroup {
    pub path: PathBuf,
    pub directory: File,
}

impl Cgroup {
    /// Takes a folder of the cgroup file system, or a path as `/proc/PID/cgroup` shows it.
    pub fn open(asked: &Path) -> Result<Self, LiveError> {
        let mut folders = std::iter::once(asked.to_owned()).chain(procfs::cgroup_folders(asked));
        let path = folders.find(|path| path.join("cgroup.procs").exists());
        let refuse = |reason| LiveError::Cgroup { path: asked.to_owned(), reason };
        let path = path.ok_or_else(|| refuse(io::Error::new(io::ErrorKind::NotFound, "there is no such cgroup")))?;
        Ok(Self { directory: File::open(&path).map_err(refuse)?, path })
    }
}

/// The map `TARGETS`, shared with the kernel and with a child between `fork` and `exec`.
pub struct TargetSet {
    map: MmapRaw,
    /// A launched command sends its pid here, and waits for an answer.
    gate: Option<UnixStream>,
}

impl TargetSet {
    pub(super) fn map(map: BorrowedFd<'_>) -> Result<Self, LiveError> {
        let len = (LAUNCHED_WORD as usize + 1) * 8;
        let map = MmapOptions::new().len(len).map_raw(map.as_raw_fd()).map_err(failed("mmap of the target set"))?;
        Ok(Self { map, gate: None })
    }

    /// A launched command will send its pid to the returned socket, and wait for a byte before its `exec`.
    pub(super) fn hold_launched(&mut self) -> io::Result<UnixStream> {
        let (ours, commands) = UnixStream::pair()?;
        // The command has a copy of our end too, so it would not notice our death.
        commands.set_read_timeout(Some(Duration::from_secs(30)))?;
        self.gate = Some(commands);
        Ok(ours)
    }

    fn words(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is page-aligned and this long, and the BPF programs change it only atomically.
        unsafe { std::slice::from_raw_parts(self.map.as_ptr().cast(), self.map.len() / 8) }
    }

    fn mark(&self, id: Pid) {
        if let Some(word) = self.words()[..LAUNCHED_WORD as usize].get(id as usize / 64) {
            word.fetch_or(1 << (id % 64), Ordering::SeqCst);
        }
    }

    /// Makes the calling process a target from its next `exec`. Safe to call in the child of a `fork`.
    pub fn admit_launched(&self) {
        let pid = std::process::id();
        self.words()[LAUNCHED_WORD as usize].store(pid.into(), Ordering::SeqCst);
        self.mark(pid);
        if let Some(mut gate) = self.gate.as_ref() {
            let _ = gate.write_all(&pid.to_ne_bytes()).and_then(|()| gate.read_exact(&mut [0]));
        }
    }
}
