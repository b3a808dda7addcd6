//! Uprobes, tracepoints and kprobes, each of which runs its program on every CPU through one perf event.

use std::collections::BTreeSet;
use std::ffi::{CStr, CString};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::Path;
use std::sync::{Arc, Mutex};

use object::elf::{SHN_UNDEF, STT_FUNC, STT_GNU_IFUNC};
use perf_event_open_sys::bindings as perf;

use super::error::failed;
use super::inherited_uprobes::{self, InheritedUprobes, ThreadWatcher};
use super::notes::Notes;
use super::perf::{PerfEvent, attributes};
use super::program::Programs;
use super::target::{Cgroup, Target, TargetSet};
use super::tracefs::{Definition, Tracefs};
use super::trigger::Trigger;
use super::wire::Cookie;
use super::{LiveError, Options, cpus, lock};
use crate::address::{FileOffset, LinkAddress};
use crate::binary::{self, Contents, Demangler, Elf, SymbolTable, Unusable};
use crate::event::OpenFile;

/// Overloads, instances of a generic function and local functions can share a name.
const MAX_NAMESAKES: usize = 256;

/// Dropping it takes the probes out, and waits until none of their programs is running.
#[derive(Default)]
pub struct Probes {
    linked: Vec<(PerfEvent, OwnedFd, Cookie)>,
    inherited: Option<InheritedUprobes>,
}

impl Probes {
    pub fn open(
        options: &Options,
        programs: &mut Programs,
        targets: &mut TargetSet,
        notes: &Notes,
    ) -> Result<Self, LiveError> {
        // Declared first, so that after an error the definitions are dropped after their events.
        let mut definitions = Vec::new();
        let mut linked = Vec::new();
        for (index, trigger) in options.events.iter().enumerate() {
            let (events, program) = match trigger {
                Trigger::Uprobe { file, symbol } => {
                    (uprobes(file, symbol, &options.target, &mut definitions), "on_uprobe")
                }
                Trigger::Tracepoint { group, name } => {
                    (tracepoint(group, name).map(|event| vec![event]), "on_tracepoint")
                }
                _ => continue,
            };
            // Some tracepoints fire within the ring's own lock, or in an NMI.
            let alone = matches!(trigger, Trigger::Tracepoint { .. });
            for event in events.map_err(|refusal| refused(trigger.name(), refusal))? {
                linked.push((event, programs.loaded(program)?, Cookie::new(index as u8, alone, 1)));
            }
        }
        if definitions.is_empty() {
            return Ok(Self { linked, inherited: None });
        }
        let inherited = InheritedUprobes::start(definitions, &options.target, targets, notes.clone());
        let inherited = inherited.map_err(|error| refused("a uprobe".into(), refusal(error)))?;
        Ok(Self { linked, inherited: Some(inherited) })
    }

    pub fn thread_watcher(&self) -> Option<ThreadWatcher> {
        self.inherited.as_ref().map(|inherited| inherited.watcher.clone())
    }

    /// A probe runs its program from the moment that they are linked, enabled or not.
    pub fn start(&mut self) -> Result<(), LiveError> {
        self.linked.iter_mut().try_for_each(|(event, program, cookie)| event.run(program.as_fd(), *cookie))
    }
}

/// Takes a session's probes out when it is dropped, for a caller that may exit before that session has stopped.
pub struct ProbeGuard(pub(super) Arc<Mutex<Probes>>);

impl Drop for ProbeGuard {
    fn drop(&mut self) {
        *lock(&self.0) = Probes::default();
    }
}

/// The id by which programs that perf does not filter know the target cgroup. Zero if there is none of version 2.
pub fn cgroup_id(options: &Options, cgroup: Option<&Cgroup>) -> Result<u64, LiveError> {
    let Some(cgroup) = cgroup else { return Ok(0) };
    if cgroup.path.join("cgroup.controllers").exists() {
        return Ok(rustix::fs::fstat(&cgroup.directory).map_err(failed("fstat of the cgroup"))?.st_ino);
    }
    let is_probe = |event: &&Trigger| matches!(event, Trigger::Uprobe { .. } | Trigger::Tracepoint { .. });
    options.events.iter().find(is_probe).map_or(Ok(0), |probe| {
        let reason = "it cannot be kept to a cgroup of version 1".into();
        Err(LiveError::Event { name: probe.name(), reason, cure: "pass a cgroup of version 2, or --pid" })
    })
}

/// The cause, and the cure.
type Refusal = (String, &'static str);

fn refused(name: String, (reason, cure): Refusal) -> LiveError {
    LiveError::Event { name, reason, cure }
}

fn refusal(error: io::Error) -> Refusal {
    let cure = match error.kind() {
        io::ErrorKind::PermissionDenied => LiveError::NEEDS_ADMIN,
        _ => "`stackslice doctor` checks this host",
    };
    (format!("the kernel refuses it: {error}"), cure)
}

/// In one process, or in all.
fn open(attributes: perf::perf_event_attr, pid: Option<u32>) -> io::Result<PerfEvent> {
    let any_cpu = || cpus::online().ok().and_then(|cpus| cpus.first().copied()).unwrap_or(0) as i32;
    let (scope, cpu) = pid.map_or_else(|| (-1, any_cpu()), |pid| (pid as i32, -1));
    PerfEvent::open_in(attributes, scope, cpu, 0)
}

/// `kind` is `kprobe`, with a function, or `uprobe`, with a file.
pub fn breakpoint(kind: &str, within: &CStr, offset: u64, pid: Option<u32>) -> io::Result<PerfEvent> {
    let number = std::fs::read_to_string(format!("/sys/bus/event_source/devices/{kind}/type")).ok();
    let number = number.and_then(|number| number.trim().parse().ok());
    let mut probe = attributes(number.ok_or_else(|| io::Error::other(format!("it is built without {kind}s")))?, 0);
    probe.__bindgen_anon_3.uprobe_path = within.as_ptr() as u64;
    probe.__bindgen_anon_4.probe_offset = offset;
    open(probe, pid)
}

/// Returns the events to link the program to. A uprobe that new threads must inherit is added to `definitions`.
fn uprobes(
    path: &Path,
    symbol: &str,
    target: &Target,
    definitions: &mut Vec<(u64, Definition)>,
) -> Result<Vec<PerfEvent>, Refusal> {
    let unusable = |error| (format!("cannot use the file: {error}"), "give the path of a program or a library");
    let file = binary::regular_file(None, path).map_err(unusable)?;
    let Some(offsets) = find_function(&file, symbol).map_err(unusable)? else {
        let reason = "that function's code is chosen when a program is loaded".into();
        return Err((reason, "probe a function that calls it"));
    };
    match offsets.len() {
        0 if is_stripped(&file) => {
            let reason = "the file is stripped, and exports no function of that name".into();
            return Err((reason, "probe an unstripped build, or one of the functions that `nm -D` lists"));
        }
        0 => {
            return Err(("the file defines no function of that name".into(), "`nm -C` or `nm -D` lists its functions"));
        }
        1..=MAX_NAMESAKES => {}
        count => return Err((format!("{count} functions have that name"), "give one as `nm` spells it")),
    }
    let scopes: BTreeSet<_> = match target {
        Target::All => [None].into(),
        Target::Processes { pids, children: false } if !pids.is_empty() => pids.iter().copied().map(Some).collect(),
        Target::Threads { .. } => target.named_processes().unwrap_or_default().into_iter().map(Some).collect(),
        Target::Processes { .. } | Target::Cgroup(_) => {
            let define = |tracefs: Tracefs| {
                let hold = |id| Ok((id, inherited_uprobes::anchor(id)?));
                tracefs.define_uprobe(&file.file, offsets.iter().copied(), hold)
            };
            // A container may have the usual mount read-only.
            let defined = Tracefs::open().and_then(define).or_else(|_| Tracefs::mount_privately().and_then(define));
            let (definition, (id, anchor)) = defined.map_err(refusal)?;
            definitions.push((id, definition));
            return Ok(vec![anchor]);
        }
    };
    // The very file that was searched: a breakpoint at another's offset would break its code.
    let name = CString::new(format!("/proc/self/fd/{}", file.file.as_raw_fd())).unwrap_or_default();
    let places = offsets.iter().flat_map(|offset| scopes.iter().map(move |&pid| (offset.0, pid)));
    places.map(|(offset, pid)| breakpoint("uprobe", &name, offset, pid).map_err(refusal)).collect()
}

/// Where the functions start that the linker or a profile calls `wanted`. `None` if one only chooses another.
fn find_function(file: &Arc<OpenFile>, wanted: &str) -> Result<Option<BTreeSet<FileOffset>>, Unusable> {
    let elf = Elf::parse(Contents::from(file.clone()))?;
    let (mut found, mut is_indirect, mut demangler) = (BTreeSet::new(), false, Demangler::default());
    for table in [SymbolTable::full(&elf)?, SymbolTable::dynamic(&elf)?].into_iter().flatten() {
        table.for_each(|symbol| {
            let is_defined = matches!(symbol.kind, STT_FUNC | STT_GNU_IFUNC) && symbol.section != SHN_UNDEF;
            let Some(name) = is_defined.then(|| table.name(&symbol)).flatten().map(Arc::<str>::from) else { return };
            if &*name == wanted || is_entry_of(wanted, &demangler.demangle(&name)) {
                is_indirect |= symbol.kind == STT_GNU_IFUNC;
                found.extend(elf.file_offset(LinkAddress(symbol.address)));
            }
        })?;
    }
    Ok((!is_indirect).then_some(found))
}

fn is_stripped(file: &Arc<OpenFile>) -> bool {
    Elf::parse(Contents::from(file.clone())).is_ok_and(|elf| matches!(SymbolTable::full(&elf), Ok(None)))
}

/// Parameters may be left out. A lambda within the function, or a part that was split from it, is not its entry.
fn is_entry_of(wanted: &str, readable: &str) -> bool {
    let Some(rest) = readable.strip_prefix(wanted) else { return false };
    let mut depth = 0;
    let outside_parameters = rest.chars().filter(|&c| {
        depth += i32::from(c == '(') - i32::from(c == ')');
        depth == 0
    });
    let after: String = outside_parameters.collect();
    rest.is_empty() || rest.starts_with('(') && !["::", ".cold", ".part"].iter().any(|mark| after.contains(mark))
}

fn tracepoint(group: &str, name: &str) -> Result<PerfEvent, Refusal> {
    let unmounted =
        |error| (format!("tracefs is not mounted, and cannot be: {error}"), "mount it at /sys/kernel/tracing");
    let id = match Tracefs::open().map_err(unmounted)?.event_id(group, name) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            return Err((
                "this kernel has no such tracepoint".into(),
                "/sys/kernel/tracing/available_events lists them",
            ));
        }
        id => id.map_err(refusal)?,
    };
    open(attributes(perf::PERF_TYPE_TRACEPOINT, id), None).map_err(refusal)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_function_is_known_without_its_parameters_and_apart_from_its_pieces() {
        for entry in ["a::f", "a::f(std::string, void (*)(b::c)) const", "a::f(int) [clone .isra.0]"] {
            assert!(super::is_entry_of("a::f", entry), "{entry}");
        }
        for other in ["a::fun", "a::f::g()", "a::f()::{lambda()#1}::operator()() const", "a::f(int) [clone .cold]"] {
            assert!(!super::is_entry_of("a::f", other), "{other}");
        }
    }
}
