//! Finds out which user each sampled process runs as, so that `report --lines` can show what that user could read.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fs;
use std::io;
use std::path::Path;
use std::sync::mpsc::{self, SyncSender};
use std::time::Duration;

use foldhash::HashMap;

use crate::event::{Event, EventKind, Pid};

/// In nanoseconds. A process of root's is looked at this often, as it can become another user's at any time.
const ASK_AGAIN: u64 = 1_000_000_000;
const MAX_WAITING: usize = 4096;
const PATIENCE: Duration = Duration::from_secs(1);

enum Request {
    Look { pid: Pid, is_new_program: bool },
    Finish(mpsc::Sender<BTreeMap<Pid, u32>>),
}

/// The thread that reads `/proc`.
pub struct Users(SyncSender<Request>);

/// One shard's way to it, which never waits.
pub struct UserSink {
    requests: SyncSender<Request>,
    /// When each process's current program was last asked about.
    asked: HashMap<Pid, u64>,
}

impl Users {
    pub fn start() -> io::Result<Self> {
        let (sender, requests) = mpsc::sync_channel(MAX_WAITING);
        std::thread::Builder::new().name("users".into()).spawn(move || {
            let mut users = BTreeMap::new();
            for request in requests {
                match request {
                    Request::Look { pid, is_new_program } => look(&mut users, pid, is_new_program),
                    Request::Finish(answer) => {
                        let known = users.into_iter().filter_map(|(pid, user)| Some((pid, user?)));
                        return drop(answer.send(known.collect()));
                    }
                }
            }
        })?;
        Ok(Self(sender))
    }

    pub fn sink(&self) -> UserSink {
        UserSink { requests: self.0.clone(), asked: HashMap::default() }
    }

    /// The user of each process for which that is certain.
    pub fn finish(self) -> BTreeMap<Pid, u32> {
        let (sender, answer) = mpsc::channel();
        // If the queue is full, the request is dropped, and so the wait ends at once.
        drop(self.0.try_send(Request::Finish(sender)));
        answer.recv_timeout(PATIENCE).unwrap_or_default()
    }
}

impl UserSink {
    pub fn follow(&mut self, &Event { pid, tid, time, ref kind, .. }: &Event<'_>) {
        match kind {
            EventKind::Sample(_) => {
                let asked = self.asked.get(&pid);
                let is_due = asked.is_none_or(|&asked| time.saturating_sub(asked) > ASK_AGAIN);
                if is_due && self.requests.try_send(Request::Look { pid, is_new_program: asked.is_none() }).is_ok() {
                    self.asked.insert(pid, time);
                }
            }
            EventKind::Exec { .. } | EventKind::Gone => drop(self.asked.remove(&pid)),
            EventKind::Fork { .. } if pid == tid => drop(self.asked.remove(&pid)),
            _ => {}
        }
    }
}

/// A process that was seen as root and as another user counts as that user's. `None` stands for any doubt.
fn look(users: &mut BTreeMap<Pid, Option<u32>>, pid: Pid, is_new_program: bool) {
    match users.entry(pid) {
        Entry::Vacant(entry) => drop(entry.insert(user_of(pid).ok().flatten())),
        Entry::Occupied(mut entry) if *entry.get() == Some(0) => match user_of(pid) {
            Ok(user) => drop(entry.insert(user)),
            Err(_) if is_new_program => drop(entry.insert(None)),
            Err(_) => {}
        },
        Entry::Occupied(mut entry) => {
            if is_new_program && user_of(pid).is_ok_and(|user| user != *entry.get()) {
                entry.insert(None);
            }
        }
    }
}

/// `None` for a process that sees other files than we do, as one in a container does, even if it is root there.
fn user_of(pid: Pid) -> io::Result<Option<u32>> {
    let status = fs::read(format!("/proc/{pid}/status"))?;
    let shares_mounts = fs::read_link(format!("/proc/{pid}/ns/mnt"))? == fs::read_link("/proc/self/ns/mnt")?;
    if !shares_mounts || fs::read_link(format!("/proc/{pid}/root"))? != Path::new("/") {
        return Ok(None);
    }
    let status = String::from_utf8_lossy(&status);
    let ids = status.lines().find_map(|line| line.strip_prefix("Uid:")).unwrap_or_default();
    // Of the real, effective, saved and file system ids, any other one goes before root's.
    Ok(ids.split_whitespace().filter_map(|id| id.parse().ok()).min_by_key(|&id: &u32| id == 0))
}
