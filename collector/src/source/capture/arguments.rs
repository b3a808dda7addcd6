//! Cuts a command line down to the program and the arguments that name a file, as any other may be a secret.
//!
//! The files are looked for on a thread of its own, as early as can be, since a process's folder goes with it.

use std::fs;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use rustix::fs::{Mode, OFlags, ResolveFlags};

use crate::binary::watchdog::{self, Place};
use crate::event::{Event, EventKind, Pid};

const MAX_WAITING: usize = 1 << 14;
const MAX_ANCESTORS: usize = 16;
/// Past this, only the program is kept.
const PATIENCE: Duration = Duration::from_secs(2);

struct Request {
    arguments: Arc<[String]>,
    /// The process, and then its ancestors. Once a process has ended, the next one's folders stand in for its own.
    lineage: Vec<Pid>,
    answer: SyncSender<Vec<String>>,
}

/// It only computes, so the thread that drains a ring may use it.
pub struct ArgumentFilter {
    requests: SyncSender<Request>,
    parents: HashMap<Pid, Pid>,
}

/// The arguments that are kept of one command line.
pub struct KeptArguments {
    program: Option<String>,
    answer: Receiver<Vec<String>>,
    deadline: Instant,
}

impl ArgumentFilter {
    pub fn start() -> io::Result<Self> {
        let (requests, inbox) = mpsc::sync_channel::<Request>(MAX_WAITING);
        std::thread::Builder::new().name("arguments".into()).spawn(move || {
            for request in inbox {
                // A file system that does not answer costs just this command line its arguments.
                let _ = watchdog::watch(None, move || request.answer());
            }
        })?;
        Ok(Self { requests, parents: HashMap::default() })
    }

    /// `None` for an event without a command line.
    pub fn follow(&mut self, event: &Event<'_>) -> Option<KeptArguments> {
        let (parent, arguments) = match &event.kind {
            &EventKind::Fork { parent_pid, .. } if parent_pid != event.pid => (Some(parent_pid), None),
            EventKind::Snapshot(snapshot) => (snapshot.parent, Some(&snapshot.arguments)),
            EventKind::Arguments(arguments) => (None, Some(arguments)),
            _ => return None,
        };
        if let Some(parent) = parent {
            self.parents.insert(event.pid, parent);
        }
        let arguments = arguments?.clone();
        let program = arguments.first().map(|program| first_word(program));
        let lineage = std::iter::successors(Some(event.pid), |pid| self.parents.get(pid).copied());
        let lineage = lineage.take(MAX_ANCESTORS).chain([std::process::id()]).collect();
        let (sender, answer) = mpsc::sync_channel(1);
        let _ = self.requests.try_send(Request { arguments, lineage, answer: sender });
        Some(KeptArguments { program, answer, deadline: Instant::now() + PATIENCE })
    }
}

impl KeptArguments {
    pub fn wait(self) -> Vec<String> {
        let patience = self.deadline.saturating_duration_since(Instant::now());
        self.answer.recv_timeout(patience).unwrap_or_else(|_| self.program.into_iter().collect())
    }
}

impl Request {
    fn answer(self) {
        let Some((program, others)) = self.arguments.split_first() else { return };
        let Some(folders) = self.lineage.iter().find_map(|&pid| Folders::of(pid)) else { return };
        let mut kept = vec![if folders.have(program) { program.clone() } else { first_word(program) }];
        kept.extend(others.iter().filter(|argument| folders.have(argument)).cloned());
        let _ = self.answer.send(kept);
    }
}

/// A program that sets its own title, as nginx and PostgreSQL do, puts all of it in the place of its name.
fn first_word(program: &str) -> String {
    program.split_whitespace().next().unwrap_or_default().into()
}

/// Where a process's paths begin.
struct Folders {
    root: OwnedFd,
    working: OwnedFd,
    working_path: PathBuf,
}

impl Folders {
    fn of(pid: Pid) -> Option<Self> {
        let open = |name| {
            let flags = OFlags::PATH | OFlags::CLOEXEC;
            watchdog::blocking(|| rustix::fs::open(format!("/proc/{pid}/{name}"), flags, Mode::empty())).ok()
        };
        let working_path = fs::read_link(format!("/proc/{pid}/cwd")).ok()?;
        Some(Self { root: open("root")?, working: open("cwd")?, working_path })
    }

    fn have(&self, path: &str) -> bool {
        let (start, resolve) = if Path::new(path).is_absolute() {
            (&self.root, ResolveFlags::IN_ROOT)
        } else {
            (&self.working, ResolveFlags::empty())
        };
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let find = || Ok(rustix::fs::openat2(start, path, flags, Mode::empty(), resolve).is_ok());
        watchdog::blocking_at(Place::around(None, &self.working_path.join(path)), find) == Ok(true)
    }
}
