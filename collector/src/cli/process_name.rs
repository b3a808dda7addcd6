//! A value of `--pid`: a process's id, or a name that stands for all that have it now.

use std::collections::BTreeSet;

use crate::event::Pid;
use crate::source::live::procfs;
use crate::text::printable;

/// The kernel keeps only this much of a name.
const NAME_BYTES: usize = 15;

#[derive(Clone)]
pub struct Processes(BTreeSet<Pid>);

impl Processes {
    pub fn parse(text: &str) -> Result<Self, String> {
        if let Ok(pid) = text.parse() {
            return Ok(Self([pid].into()));
        }
        let kept = String::from_utf8_lossy(&text.as_bytes()[..text.len().min(NAME_BYTES)]);
        let is_meant = |&pid: &Pid| {
            pid != std::process::id() && procfs::name_of(pid, pid).is_some_and(|name| *name == *kept) && is_alive(pid)
        };
        let pids: BTreeSet<_> = procfs::processes().filter(is_meant).collect();
        if pids.is_empty() {
            return Err(format!("no process is named {}; `ps -e` lists the running ones", printable(text)));
        }
        Ok(Self(pids))
    }

    /// Where descendants are followed anyway, a server's workers are left to that, as one may end at any moment.
    pub fn ids(&self, follows_children: bool) -> impl Iterator<Item = Pid> {
        let is_child = |pid| procfs::parent_of(pid).is_none_or(|parent| self.0.contains(&parent));
        self.0.iter().copied().filter(move |&pid| !(follows_children && self.0.len() > 1 && is_child(pid)))
    }
}

/// A process lives on after its first thread has ended, for as long as it has another.
fn is_alive(pid: Pid) -> bool {
    procfs::threads(pid).any(|tid| !procfs::has_ended(tid))
}
