//! Notices that a target is gone, after which no sample of it can come.

use std::os::fd::OwnedFd;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{AtFlags, statat};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use super::LiveError;
use super::target::{Cgroup, Target};

/// Holds the target itself, so that another with the same path or pid is not taken for it.
pub struct Presence {
    cgroup: Option<Cgroup>,
    processes: Vec<OwnedFd>,
}

impl Presence {
    pub fn of(target: &Target) -> Result<Self, LiveError> {
        let cgroup = if let Target::Cgroup(path) = target { Some(Cgroup::open(path)?) } else { None };
        let open = |pid| pidfd_open(Pid::from_raw(pid as i32)?, PidfdFlags::empty()).ok();
        Ok(Self { cgroup, processes: target.named_processes()?.into_iter().filter_map(open).collect() })
    }

    /// What has become of the target, if it is gone.
    pub fn loss(&self) -> Option<String> {
        if let Some(Cgroup { path, directory }) = &self.cgroup {
            let is_removed =
                statat(directory, "cgroup.procs", AtFlags::empty()).is_err_and(|error| error == Errno::NOENT);
            return is_removed.then(|| format!("the cgroup {} was removed", path.display()));
        }
        let mut ends: Vec<_> = self.processes.iter().map(|process| PollFd::new(process, PollFlags::IN)).collect();
        let have_ended = !ends.is_empty() && poll(&mut ends, Some(&Timespec::default())) == Ok(ends.len());
        have_ended.then(|| "the target's processes have ended".into())
    }
}
