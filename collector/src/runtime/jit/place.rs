//! Finds a process's perf map: in its own `/tmp`, under the pid that it knows itself by.

use std::fs;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rustix::fs::{AtFlags, FileType, Mode, OFlags, ResolveFlags};
use rustix::time::{ClockId, clock_gettime};

use crate::binary::regular_file;
use crate::binary::watchdog::blocking;
use crate::event::{OpenFile, Pid};
use crate::invoker::Invoker;

/// Times of files and of processes are both coarse.
const SLACK: Duration = Duration::from_millis(50);

pub struct Place {
    /// Held open, as the map may be written just before the process and its mounts go.
    folder: Option<Arc<OwnedFd>>,
    name: PathBuf,
    /// Anyone may make a file in `/tmp`. `None` if it may be anyone's.
    owners: Option<Vec<u32>>,
    /// A file from before this was left by another process with the same pid.
    born: SystemTime,
    /// By how many nanoseconds the process's monotonic clock is ahead.
    pub clock_offset: i64,
}

impl Place {
    /// For a process of a recording, whose files may have been copied here by anyone.
    pub fn of_recorded(root: &Path, pid: Pid) -> Self {
        Self {
            folder: tmp_under(root),
            name: map_name(pid),
            owners: None,
            born: SystemTime::UNIX_EPOCH,
            clock_offset: 0,
        }
    }

    /// For a process that can no longer be asked whose it was. Only those whom we trust anyway will do.
    pub fn of_ended(pid: Pid, born: SystemTime) -> Self {
        let invoker = Invoker::through_sudo().map(|invoker| invoker.uid.as_raw());
        let owners = [0, rustix::process::geteuid().as_raw()].into_iter().chain(invoker).collect();
        Self { owners: Some(owners), born, ..Self::of_recorded(Path::new("/"), pid) }
    }

    pub fn of_running(pid: Pid) -> Option<Self> {
        let read = |name| {
            let bytes = blocking(|| fs::read(format!("/proc/{pid}/{name}"))).ok()?;
            Some(String::from_utf8_lossy(&bytes).into_owned())
        };
        let numbers = |text: &str, key: &str| -> Option<Vec<i64>> {
            text.lines().find_map(|line| line.strip_prefix(key))?.split_whitespace().map(|n| n.parse().ok()).collect()
        };
        let (status, stat) = (read("status")?, read("stat")?);
        let ticks: u64 = stat.rsplit_once(')')?.1.split_whitespace().nth(19)?.parse().ok()?;
        let started = Duration::from_millis(ticks.saturating_mul(1000) / rustix::param::clock_ticks_per_second());
        let age = Duration::try_from(clock_gettime(ClockId::Boottime)).ok()?.saturating_sub(started);
        let root = PathBuf::from(format!("/proc/{pid}/root"));
        // A process that has ended and is not yet reaped has no root.
        blocking(|| fs::read_link(&root)).ok()?;
        Some(Self {
            folder: tmp_under(&root),
            name: map_name(numbers(&status, "NSpid:").and_then(|ids| Some(*ids.last()? as Pid)).unwrap_or(pid)),
            // It may have begun as root.
            owners: Some(numbers(&status, "Uid:")?.into_iter().map(|id| id as u32).chain([0]).collect()),
            born: SystemTime::now().checked_sub(age)?,
            clock_offset: match read("timens_offsets").and_then(|text| numbers(&text, "monotonic")).as_deref() {
                Some(&[seconds, nanoseconds]) => seconds.saturating_mul(1_000_000_000).saturating_add(nanoseconds),
                _ => 0,
            },
        })
    }

    pub fn open(&self) -> Option<Arc<OpenFile>> {
        let folder = self.folder.as_ref()?;
        // A link would pass for its target, which may be root's.
        let entry = blocking(|| rustix::fs::statat(folder, &self.name, AtFlags::SYMLINK_NOFOLLOW)).ok()?;
        if FileType::from_raw_mode(entry.st_mode) != FileType::RegularFile {
            return None;
        }
        let map = regular_file(Some(folder), &self.name).ok().filter(|map| map.stamp.inode == entry.st_ino)?;
        let metadata = blocking(|| map.file.metadata()).ok()?;
        let is_its_own = self.owners.as_ref().is_none_or(|owners| owners.contains(&metadata.uid()));
        (is_its_own && metadata.modified().ok()?.checked_add(SLACK)? >= self.born).then_some(map)
    }
}

fn map_name(pid: Pid) -> PathBuf {
    format!("perf-{pid}.map").into()
}

/// No symbolic link leads out of `root`.
fn tmp_under(root: &Path) -> Option<Arc<OwnedFd>> {
    let (flags, confined) = (OFlags::PATH | OFlags::CLOEXEC, ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS);
    let root = blocking(|| rustix::fs::open(root, flags, Mode::empty())).ok()?;
    blocking(|| rustix::fs::openat2(&root, "tmp", flags, Mode::empty(), confined)).ok().map(Arc::new)
}
