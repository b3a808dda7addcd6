//! Tells BPF which processes run an interpreter, and how to read its frames. Files are examined on a thread of their own.

use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::time::Duration;

use aya::maps::MapData;
use foldhash::{HashMap, HashSet};

use super::error::failed;
use super::notes::{Notes, Topic};
use super::{LiveError, Resync, drain};
use crate::binary::{DebugSearch, Elf, Files, watchdog};
use crate::event::{EventKind, FileStamp, Mapping, Pid, Waiting};
use crate::runtime::wire::Plan;
use crate::runtime::{RUNTIMES, file_name};

pub const MAX_PROCESSES: u32 = 1 << 14;
const MAX_FILES: usize = 256;
/// How long the start of sampling waits for the interpreters that are already running.
const PATIENCE: Duration = Duration::from_secs(1);

/// The map `PLANS`.
pub type Plans = aya::maps::HashMap<MapData, Pid, Plan>;

// SAFETY: it is plain data, as its `bytemuck::Pod` shows.
unsafe impl aya::Pod for Plan {}

enum Job {
    /// A file that may be the runtime with this index. Unless it is the process's first, an earlier plan stands: an
    /// interpreter that loads the library of another, or of itself, goes on running its own.
    Examine {
        pid: Pid,
        mapping: Box<Mapping>,
        runtime: usize,
        is_first: bool,
    },
    Inherit {
        parent: Pid,
        child: Pid,
    },
    Forget(Pid),
    /// Dropped when its turn comes.
    Signal(SyncSender<()>),
}

/// It never waits, so the threads that drain the rings may use it.
pub struct Interpreters {
    jobs: SyncSender<Job>,
    /// Those that may have a plan.
    candidates: HashSet<Pid>,
    resync: Resync,
}

impl Interpreters {
    pub fn start(plans: Plans, notes: Notes, resync: Resync) -> Result<Self, LiveError> {
        let (jobs, inbox) = sync_channel(MAX_PROCESSES as usize / 2);
        let examiner = Examiner { plans, notes, files: HashMap::default() };
        let thread = std::thread::Builder::new().name("runtimes".into());
        thread.spawn(move || examiner.serve(&inbox)).map_err(failed("starting a thread"))?;
        Ok(Self { jobs, candidates: HashSet::default(), resync })
    }

    /// Returns a call that waits a moment for the jobs so far.
    pub fn settling(&self) -> impl FnOnce() + use<> {
        let (signal, done) = sync_channel(1);
        if !self.candidates.is_empty() {
            self.send(Job::Signal(signal));
        }
        move || _ = done.recv_timeout(PATIENCE)
    }

    pub fn follow(&mut self, pid: Pid, event: &EventKind<'_>) {
        match event {
            EventKind::Map(mapping) => {
                self.examine_if_named(pid, mapping);
                self.follow_extension(pid, mapping, None);
            }
            EventKind::Snapshot(snapshot) => {
                // An exec may have been missed.
                let was_candidate = self.candidates.remove(&pid);
                snapshot.mappings.iter().for_each(|mapping| self.examine_if_named(pid, mapping));
                snapshot
                    .mappings
                    .iter()
                    .for_each(|mapping| self.follow_extension(pid, mapping, snapshot.mappings.first()));
                if was_candidate && !self.candidates.contains(&pid) {
                    self.send(Job::Forget(pid));
                }
            }
            &EventKind::Fork { parent_pid, .. } if parent_pid == pid => {}
            &EventKind::Fork { parent_pid, .. } if self.candidates.contains(&parent_pid) => {
                self.candidates.insert(pid);
                self.send(Job::Inherit { parent: parent_pid, child: pid });
            }
            EventKind::Fork { .. } | EventKind::Exec { .. } | EventKind::Gone if self.candidates.remove(&pid) => {
                self.send(Job::Forget(pid));
            }
            _ => {}
        }
    }

    fn examine_if_named(&mut self, pid: Pid, mapping: &Mapping) {
        let name = file_name(&mapping.file);
        if let Some(index) = RUNTIMES.iter().position(|it| it.interpreter().is_some() && (it.may_be)(name)) {
            self.examine(pid, mapping, index);
        }
    }

    /// An extension in a process without an interpreter's file shows that the program has one linked in.
    fn follow_extension(&mut self, pid: Pid, mapping: &Mapping, program: Option<&Mapping>) {
        let name = file_name(&mapping.file);
        let owner = RUNTIMES.iter().position(|it| it.interpreter().is_some_and(|it| (it.is_extension)(name)));
        match (owner.filter(|_| !self.candidates.contains(&pid)), program) {
            (Some(index), Some(program)) => self.examine(pid, program, index),
            (Some(_), None) => self.resync.process(pid),
            (None, _) => {}
        }
    }

    fn examine(&mut self, pid: Pid, mapping: &Mapping, runtime: usize) {
        if mapping.file.opening {
            let is_first = self.candidates.insert(pid);
            self.send(Job::Examine { pid, mapping: Box::new(mapping.clone()), runtime, is_first });
        }
    }

    /// A job that finds no room costs a process its frames. A plan that outstays its program finds none to read.
    fn send(&self, job: Job) {
        let _ = self.jobs.try_send(job);
    }
}

struct Examiner {
    plans: Plans,
    notes: Notes,
    files: HashMap<FileStamp, Option<Examined>>,
}

struct Examined {
    plan: Plan,
    /// The end in the file of each segment of code, and its address less its offset.
    code: Vec<(u64, u64)>,
}

impl Examiner {
    fn serve(mut self, jobs: &Receiver<Job>) {
        drain::raise_priority();
        for job in jobs {
            let (pid, plan) = match job {
                Job::Examine { pid, is_first: false, .. } if self.plans.get(&pid, 0).is_ok() => continue,
                Job::Examine { pid, mapping, runtime, .. } => (pid, self.plan(&mapping, runtime)),
                Job::Inherit { parent, child } => (child, self.plans.get(&parent, 0).ok()),
                Job::Forget(pid) => (pid, None),
                Job::Signal(signal) => {
                    drop(signal);
                    continue;
                }
            };
            let Some(plan) = plan else {
                let _ = self.plans.remove(&pid);
                continue;
            };
            if self.plans.insert(pid, plan, 0).is_err() {
                self.note(format!("Some processes have native frames only: over {MAX_PROCESSES} run an interpreter"));
            }
        }
    }

    fn plan(&mut self, mapping: &Mapping, runtime: usize) -> Option<Plan> {
        let stamp = mapping.file.opened.wait().as_ref().ok()?.stamp;
        if !self.files.contains_key(&stamp) {
            if self.files.len() == MAX_FILES {
                self.files.clear();
            }
            let binary = Files::new(DebugSearch::default()).binary(&mapping.file, Waiting::Allowed).ok()?.ok()?;
            let (examine, code) = (RUNTIMES[runtime].interpreter()?.examine, code_segments(&binary.file.elf));
            let plan = watchdog::watch(Some(stamp.device), move || examine(&binary)).ok()?.unwrap_or_else(|why| {
                self.note(format!("{} has native frames only: {why}", mapping.file.path.display()));
                None
            });
            self.files.insert(stamp, plan.map(|plan| Examined { plan, code }));
        }
        let Examined { mut plan, ref code } = *self.files.get(&stamp)?.as_ref()?;
        let (_, shift) = code.iter().find(|&&(end, _)| mapping.pgoff.0 < end)?;
        let bias = mapping.start.0.wrapping_sub(mapping.pgoff.0).wrapping_sub(*shift);
        let [hot, cold] = &mut plan.interpreter;
        for address in [&mut plan.root, &mut plan.code_type, &mut hot.value, &mut cold.value] {
            *address = address.wrapping_add(bias);
        }
        Some(Plan { runtime: runtime as u32, ..plan })
    }

    fn note(&self, note: String) {
        self.notes.add(Topic::Interpreters, note);
    }
}

fn code_segments(elf: &Elf) -> Vec<(u64, u64)> {
    let code = elf.loads().filter(|segment| segment.flags & object::elf::PF_X != 0);
    code.map(|it| (it.offset.saturating_add(it.size), it.address.wrapping_sub(it.offset))).collect()
}
