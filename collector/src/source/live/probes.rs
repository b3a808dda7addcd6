//! Uprobes, tracepoints and kprobes, each of which is one perf event for all CPUs.

use std::collections::BTreeSet;
use std::ffi::{CStr, CString};
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;

use object::elf::{SHN_UNDEF, STT_FUNC, STT_GNU_IFUNC};
use perf_event_open_sys::bindings as perf;
use rustix::fs::{Mode, OFlags};

use super::error::failed;
use super::perf::{PerfEvent, attributes, owned};
use super::program::Programs;
use super::target::{Cgroup, Target};
use super::trigger::Trigger;
use super::wire::Cookie;
use super::{LiveError, Options, cpus};
use crate::address::{FileOffset, LinkAddress};
use crate::binary::{self, Contents, Demangler, Elf, SymbolTable, Unusable};
use crate::event::OpenFile;

/// Overloads, instances of a generic function and local functions can share a name.
const MAX_NAMESAKES: usize = 256;

/// Dropping it takes the probes out, and waits until none of their programs is running.
#[derive(Default)]
pub struct Probes(Vec<(PerfEvent, OwnedFd, Cookie)>);

impl Probes {
    pub fn open(options: &Options, programs: &mut Programs) -> Result<Self, LiveError> {
        let mut probes = Vec::new();
        for (index, trigger) in options.events.iter().enumerate() {
            let refuse = |(reason, cure)| LiveError::Event { name: trigger.name(), reason, cure };
            let (events, program) = match trigger {
                Trigger::Uprobe { file, symbol } => (uprobes(file, symbol, &options.target), "on_uprobe"),
                Trigger::Tracepoint { group, name } => {
                    (tracepoint(group, name).map(|event| vec![event]), "on_tracepoint")
                }
                _ => continue,
            };
            // Some tracepoints fire within the ring's own lock, or in an NMI.
            let alone = matches!(trigger, Trigger::Tracepoint { .. });
            for event in events.map_err(refuse)? {
                probes.push((event, programs.loaded(program)?, Cookie::new(index as u8, alone, 1)));
            }
        }
        Ok(Self(probes))
    }

    /// A probe runs its program from the moment that they are linked, enabled or not.
    pub fn start(&mut self) -> Result<(), LiveError> {
        self.0.iter_mut().try_for_each(|(event, program, cookie)| event.run(program.as_fd(), *cookie))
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

fn uprobes(path: &Path, symbol: &str, target: &Target) -> Result<Vec<PerfEvent>, Refusal> {
    let unusable = |error| (format!("cannot use the file: {error}"), "give the path of a program or a library");
    let file = binary::regular_file(None, path).map_err(unusable)?;
    let Some(offsets) = find_function(&file, symbol).map_err(unusable)? else {
        let reason = "that function's code is chosen when a program is loaded".into();
        return Err((reason, "probe a function that calls it"));
    };
    match offsets.len() {
        0 => {
            return Err(("the file defines no function of that name".into(), "`nm -C` or `nm -D` lists its functions"));
        }
        1..=MAX_NAMESAKES => {}
        count => return Err((format!("{count} functions have that name"), "give one as `nm` spells it")),
    }
    // The kernel cannot pass a probe on to a child, so unless the processes are known it goes into all that map the file.
    let pids = match target {
        Target::Processes { children: false, .. } | Target::Threads { .. } => {
            target.named_processes().unwrap_or_default()
        }
        _ => Vec::new(),
    };
    let scopes: BTreeSet<_> = if pids.is_empty() { [None].into() } else { pids.into_iter().map(Some).collect() };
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
    let mounted = rustix::fs::open("/sys/kernel/tracing/events/..", OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
    let tracefs = mounted.or_else(|_| private_tracefs()).map_err(unmounted)?;
    let mut id = String::new();
    match rustix::fs::openat(tracefs, format!("events/{group}/{name}/id"), OFlags::CLOEXEC, Mode::empty()) {
        Err(rustix::io::Errno::NOENT) => {
            return Err((
                "this kernel has no such tracepoint".into(),
                "/sys/kernel/tracing/available_events lists them",
            ));
        }
        file => std::fs::File::from(file.map_err(|error| refusal(error.into()))?)
            .read_to_string(&mut id)
            .map_err(refusal)?,
    };
    let id = id.trim().parse().map_err(|error| refusal(io::Error::other(error)))?;
    open(attributes(perf::PERF_TYPE_TRACEPOINT, id), None).map_err(refusal)
}

/// A mount that no one else sees, and that ends with its descriptor.
fn private_tracefs() -> io::Result<OwnedFd> {
    const CLOEXEC: libc::c_long = 1;
    const FSCONFIG_CMD_CREATE: libc::c_long = 6;
    const NONE: libc::c_long = 0;
    // SAFETY: the only pointer is to a C string, and both descriptors are new.
    unsafe {
        let context = owned(libc::syscall(libc::SYS_fsopen, c"tracefs".as_ptr(), CLOEXEC))?;
        if libc::syscall(libc::SYS_fsconfig, context.as_raw_fd(), FSCONFIG_CMD_CREATE, NONE, NONE, NONE) != 0 {
            return Err(io::Error::last_os_error());
        }
        owned(libc::syscall(libc::SYS_fsmount, context.as_raw_fd(), CLOEXEC, NONE))
    }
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
