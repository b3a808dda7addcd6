//! Loads the BPF programs, and gives access to their maps.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use aya::maps::{Map, MapData, MapError, PerCpuArray};
use aya::programs::iter::IterLink;
use aya::programs::raw_trace_point::RawTracePointLink;
use aya::programs::{Iter, Program, RawTracePoint};
use aya::{Ebpf, EbpfLoader, VerifierLogLevel};
use aya_log::EbpfLogger;

use super::cgroups::{self, Cgroups};
use super::error::failed;
use super::interpreters;
use super::waits::MAX_WAITS;
use super::wire::{Config, Counters, EventConfig};
use super::{LiveError, Options};

#[cfg(target_arch = "x86_64")]
static OBJECT: &[u8] = aya::include_bytes_aligned!("../../../bpf/sampler-x86_64.o");
#[cfg(target_arch = "aarch64")]
static OBJECT: &[u8] = aya::include_bytes_aligned!("../../../bpf/sampler-aarch64.o");

/// Room for the arguments of 500 programs.
pub const NOTICE_RING_SIZE: u32 = 2 << 20;

// SAFETY: it is plain data, as its `bytemuck::Pod` shows.
unsafe impl aya::Pod for Config {}
// SAFETY: it is plain data, as its `bytemuck::Pod` shows.
unsafe impl aya::Pod for Counters {}
// SAFETY: it is plain data, as its `bytemuck::Pod` shows.
unsafe impl aya::Pod for EventConfig {}

pub struct Programs {
    loaded: Ebpf,
    pub cgroups: Cgroups,
    counters: PerCpuArray<MapData, Counters>,
    messages: Option<EbpfLogger<&'static dyn log::Log>>,
}

/// Keeps the end of the verifier's log, which says what it objects to.
fn refused(error: impl std::error::Error + Send + Sync + 'static) -> LiveError {
    let error = anyhow::Error::new(error);
    let text = format!("{error:#}");
    log::debug!("{text}");
    let lines: Vec<_> = text.lines().collect();
    let summary = lines[lines.len().saturating_sub(6)..].join("; ");
    let code = error.root_cause().downcast_ref::<std::io::Error>().and_then(std::io::Error::raw_os_error);
    LiveError::of_loading(code, &text, summary)
}

fn missing(name: &str) -> LiveError {
    LiveError::Load(format!("the object has no {name}"))
}

impl Programs {
    pub fn load(config: &Config, events: &EventConfig, options: &Options) -> Result<Self, LiveError> {
        let (follow_forks, notices) = (options.target.follows_forks(), options.lifecycle);
        let verbose = log::log_enabled!(log::Level::Debug);
        // Zero lets the verifier drop the logging code.
        let log_level = if verbose { u8::MAX } else { 0 };
        let rings: Vec<_> = (0..config.shards).map(ring_name).collect();
        let mut loader = loader_without_kernel_types();
        loader
            .btf(None)
            .verifier_log_level(if verbose { VerifierLogLevel::DEBUG } else { VerifierLogLevel::STATS })
            .override_global("CONFIG", config, true)
            .override_global("EVENTS", events, true)
            .override_global("AYA_LOG_LEVEL", &log_level, true);
        for ring in &rings {
            loader.map_max_entries(ring, config.ring_size);
        }
        if options.counts_waits() {
            loader.map_max_entries("WAITS", MAX_WAITS);
        }
        if config.interpreters != 0 {
            loader.map_max_entries("PLANS", interpreters::MAX_PROCESSES);
        }
        if notices {
            loader.map_max_entries("NOTICES", NOTICE_RING_SIZE);
        }
        if config.cgroups.task_cgroups != 0 {
            loader
                .map_max_entries("CGROUP_PATHS", cgroups::MAX_PATHS)
                .map_max_entries("EXCLUDED", cgroups::MAX_EXCLUDED);
        }
        let mut loaded = loader.load(OBJECT).map_err(refused)?;

        let parting: &mut RawTracePoint = program(&mut loaded, "on_parting")?.try_into().map_err(refused)?;
        parting.load().map_err(refused)?;
        // The first exists from Linux 6.10, and the second comes early enough from 6.16. Without them, samples
        // from within exec and exit have no user stack, and say so.
        if parting.attach("sched_prepare_exec").is_ok() {
            parting.attach("sched_process_exit").map_err(refused)?;
        }
        for (moment, _) in [("fork", follow_forks), ("exec", notices), ("exit", notices)].iter().filter(|hook| hook.1) {
            let follower: &mut RawTracePoint =
                program(&mut loaded, &format!("on_{moment}"))?.try_into().map_err(refused)?;
            follower.load().map_err(refused)?;
            follower.attach(&format!("sched_process_{moment}")).map_err(refused)?;
        }
        let mut take = |name| loaded.take_map(name).ok_or_else(|| missing(name));
        let counters = take("COUNTERS")?.try_into().map_err(refused)?;
        let cgroups = Cgroups {
            paths: take("CGROUP_PATHS")?.try_into().map_err(refused)?,
            excluded: take("EXCLUDED")?.try_into().map_err(refused)?,
        };
        let messages = verbose.then(|| EbpfLogger::init(&mut loaded)).transpose().map_err(refused)?;
        Ok(Self { loaded, cgroups, counters, messages })
    }

    /// A program for perf events, which is loaded when it is first asked for.
    pub fn loaded(&mut self, name: &str) -> Result<OwnedFd, LiveError> {
        let program = program(&mut self.loaded, name)?;
        if program.fd().is_err() {
            match program {
                Program::PerfEvent(program) => program.load(),
                Program::KProbe(program) => program.load(),
                Program::UProbe(program) => program.load(),
                Program::TracePoint(program) => program.load(),
                _ => return Err(missing(name)),
            }
            .map_err(refused)?;
        }
        program.fd().map_err(refused)?.as_fd().try_clone_to_owned().map_err(failed("dup"))
    }

    /// Runs a program at a tracepoint for as long as the link lives. `None` if the kernel has no such tracepoint.
    pub fn trace(&mut self, name: &str, tracepoint: &str) -> Result<Option<RawTracePointLink>, LiveError> {
        let tracer: &mut RawTracePoint = program(&mut self.loaded, name)?.try_into().map_err(refused)?;
        tracer.load().map_err(refused)?;
        tracer.attach(tracepoint).ok().map(|link| tracer.take_link(link).map_err(refused)).transpose()
    }

    pub fn task_iterator(&mut self, name: &str) -> Result<IterLink, LiveError> {
        let iterator: &mut Iter = program(&mut self.loaded, name)?.try_into().map_err(refused)?;
        if iterator.fd().is_err() {
            let types = aya::Btf::from_sys_fs().map_err(|error| LiveError::Btf(error.to_string()))?;
            iterator.load("task", &types).map_err(refused)?;
        }
        let link = iterator.attach().map_err(refused)?;
        iterator.take_link(link).map_err(refused)
    }

    pub fn take_map<T: TryFrom<Map, Error = MapError>>(&mut self, name: &str) -> Result<T, LiveError> {
        self.loaded.take_map(name).ok_or_else(|| missing(name))?.try_into().map_err(refused)
    }

    pub fn ring(&self, shard: u32) -> Result<BorrowedFd<'_>, LiveError> {
        self.map(&ring_name(shard))
    }

    pub fn notices(&self) -> Result<BorrowedFd<'_>, LiveError> {
        self.map("NOTICES")
    }

    pub fn targets(&self) -> Result<BorrowedFd<'_>, LiveError> {
        self.map("TARGETS")
    }

    fn map(&self, name: &str) -> Result<BorrowedFd<'_>, LiveError> {
        match self.loaded.map(name) {
            Some(Map::RingBuf(map) | Map::Array(map)) => Ok(map.fd().as_fd()),
            _ => Err(missing(name)),
        }
    }

    /// Summed over the CPUs.
    pub fn counters(&self) -> Result<Counters, LiveError> {
        let per_cpu = self.counters.get(&0, 0).map_err(refused)?;
        let sum = |count: fn(&Counters) -> u64| per_cpu.iter().map(count).sum();
        Ok(Counters {
            taken: sum(|c| c.taken),
            ring_full: sum(|c| c.ring_full),
            ring_busy: sum(|c| c.ring_busy),
            reentered: sum(|c| c.reentered),
            excluded: sum(|c| c.excluded),
            too_many_waits: sum(|c| c.too_many_waits),
        })
    }

    /// Passes what the programs have logged on to our own log.
    pub fn forward_messages(&mut self) {
        if let Some(messages) = &mut self.messages {
            messages.flush();
        }
    }
}

/// `EbpfLoader::new` always parses the kernel's BTF, which our objects do not need, and which would be a third of our
/// start-up time and most of our peak memory. So it is called on a thread whose root folder is empty.
pub fn loader_without_kernel_types<'a>() -> EbpfLoader<'a> {
    let blinkered = || {
        // SAFETY: only this thread's root and working folder are unshared, not its descriptors.
        if unsafe { rustix::thread::unshare_unsafe(rustix::thread::UnshareFlags::FS) }.is_ok() {
            // Without `CAP_SYS_CHROOT`, starting just takes longer.
            let _ = rustix::process::chroot("/proc/self/fdinfo");
        }
        EbpfLoader::new()
    };
    let made = std::thread::scope(|scope| std::thread::Builder::new().spawn_scoped(scope, blinkered).ok()?.join().ok());
    made.unwrap_or_default()
}

fn ring_name(shard: u32) -> String {
    format!("RING_{shard}")
}

fn program<'a>(loaded: &'a mut Ebpf, name: &str) -> Result<&'a mut Program, LiveError> {
    loaded.program_mut(name).ok_or_else(|| missing(name))
}
