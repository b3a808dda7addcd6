//! The perf events on each CPU: one that fires the sampler, and one that reports maps, forks, execs and exits.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};

use memmap2::{MmapOptions, MmapRaw};
use perf_event_open_sys::{bindings as perf, ioctls, perf_event_open};

use super::LiveError;
use super::error::failed;
use super::target::Cgroup;

/// Room for about 2,000 records from one CPU.
const SIDE_BAND_BYTES: usize = 256 << 10;
/// The largest side-band record: a mapping with a path of `PATH_MAX`.
const LARGEST_RECORD: u64 = 4096 + 128;

fn attributes(config: u32) -> perf::perf_event_attr {
    let mut attributes = perf::perf_event_attr {
        type_: perf::PERF_TYPE_SOFTWARE,
        size: size_of::<perf::perf_event_attr>() as u32,
        config: config.into(),
        // What ends every record; `side_band` relies on it.
        sample_type: u64::from(perf::PERF_SAMPLE_TID | perf::PERF_SAMPLE_TIME),
        clockid: libc::CLOCK_MONOTONIC,
        ..Default::default()
    };
    attributes.set_sample_id_all(1);
    attributes.set_use_clockid(1);
    attributes.set_disabled(1);
    attributes
}

pub struct PerfEvent(OwnedFd);

impl PerfEvent {
    /// Per CPU rather than per task: a task's own event starts a fresh period, and misses short processes.
    fn open(mut attributes: perf::perf_event_attr, cpu: u32, cgroup: Option<&Cgroup>) -> Result<Self, LiveError> {
        let (scope, flags) =
            cgroup.map_or((-1, 0), |cgroup| (cgroup.directory.as_raw_fd(), perf::PERF_FLAG_PID_CGROUP));
        // SAFETY: `attributes` is valid, and as large as it says.
        let fd = unsafe {
            perf_event_open(&mut attributes, scope, cpu as i32, -1, (flags | perf::PERF_FLAG_FD_CLOEXEC).into())
        };
        if fd >= 0 {
            // SAFETY: the descriptor is new, and ours alone.
            return Ok(Self(unsafe { OwnedFd::from_raw_fd(fd) }));
        }
        let error = io::Error::last_os_error();
        Err(match (cgroup, error.raw_os_error()) {
            (Some(cgroup), Some(libc::EBADF | libc::ENOENT)) => LiveError::Cgroup {
                path: cgroup.path.clone(),
                reason: "its hierarchy does not have the perf_event controller".into(),
            },
            _ => failed("perf_event_open")(error),
        })
    }

    /// A stopped clock that runs `program` after each `period` nanoseconds that `cpu` is busy.
    pub fn clock(
        period: u64,
        cpu: u32,
        cgroup: Option<&Cgroup>,
        program: BorrowedFd<'_>,
        reports: &SideBandRing,
    ) -> Result<Self, LiveError> {
        let mut attributes = attributes(perf::PERF_COUNT_SW_CPU_CLOCK);
        attributes.__bindgen_anon_1.sample_period = period;
        attributes.set_exclude_idle(1);
        let event = Self::open(attributes, cpu, cgroup)?;
        let fd = event.0.as_raw_fd();
        // SAFETY: the request takes a descriptor by value.
        check("PERF_EVENT_IOC_SET_BPF", unsafe { ioctls::SET_BPF(fd, program.as_raw_fd() as u32) })?;
        // The kernel tells of throttling in the event's ring.
        // SAFETY: the request takes a descriptor by value.
        check("PERF_EVENT_IOC_SET_OUTPUT", unsafe { ioctls::SET_OUTPUT(fd, reports.event.0.as_raw_fd()) })?;
        Ok(event)
    }

    pub fn enable(&self) -> Result<(), LiveError> {
        // SAFETY: the request takes no pointer.
        check("PERF_EVENT_IOC_ENABLE", unsafe { ioctls::ENABLE(self.0.as_raw_fd(), 0) })
    }

    /// On return, the program is no longer running for this event.
    pub fn disable(&self) -> Result<(), LiveError> {
        // SAFETY: the request takes no pointer.
        check("PERF_EVENT_IOC_DISABLE", unsafe { ioctls::DISABLE(self.0.as_raw_fd(), 0) })
    }
}

fn check(call: &'static str, status: i32) -> Result<(), LiveError> {
    if status < 0 { Err(failed(call)(io::Error::last_os_error())) } else { Ok(()) }
}

/// One CPU's side-band records.
pub struct SideBandRing {
    pub cpu: u32,
    event: PerfEvent,
    memory: MmapRaw,
    pub size: usize,
}

impl SideBandRing {
    pub fn open(cpu: u32, cgroup: Option<&Cgroup>) -> Result<Self, LiveError> {
        let mut attributes = attributes(perf::PERF_COUNT_SW_DUMMY);
        attributes.set_mmap(1);
        attributes.set_mmap2(1);
        attributes.set_comm(1);
        attributes.set_comm_exec(1);
        attributes.set_task(1);
        // Wake for every record: a file must be opened while its process lives.
        attributes.set_watermark(1);
        attributes.__bindgen_anon_2.wakeup_watermark = 1;
        let event = PerfEvent::open(attributes, cpu, cgroup)?;
        let page = rustix::param::page_size();
        let size = SIDE_BAND_BYTES.max(page);
        let memory =
            MmapOptions::new().len(page + size).map_raw(event.0.as_raw_fd()).map_err(failed("mmap of a perf ring"))?;
        event.enable()?;
        Ok(Self { cpu, event, memory, size })
    }

    fn position(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: the offset is that of an aligned word in the control page, which the kernel uses atomically.
        unsafe { AtomicU64::from_ptr(self.memory.as_mut_ptr().add(offset).cast()) }
    }

    /// Moves all waiting records to `records`. Returns whether the ring was so full that some may have been dropped:
    /// the kernel says so only with its next record, which may never come.
    pub fn take(&mut self, records: &mut Vec<u8>) -> bool {
        let (head, tail) = (
            self.position(std::mem::offset_of!(perf::perf_event_mmap_page, data_head)),
            self.position(std::mem::offset_of!(perf::perf_event_mmap_page, data_tail)),
        );
        let (start, end) = (tail.load(Ordering::Relaxed), head.load(Ordering::Acquire));
        let len = (end.wrapping_sub(start) as usize).min(self.size);
        let offset = start as usize % self.size;
        let before_wrap = len.min(self.size - offset);
        records.clear();
        for (offset, len) in [(offset, before_wrap), (0, len - before_wrap)] {
            let from = self.memory.len() - self.size + offset;
            // SAFETY: the range is inside the mapping, and the kernel leaves it alone until the tail moves.
            records.extend_from_slice(unsafe { std::slice::from_raw_parts(self.memory.as_ptr().add(from), len) });
        }
        tail.store(end, Ordering::Release);
        len as u64 + LARGEST_RECORD > self.size as u64
    }
}

impl AsFd for SideBandRing {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.event.0.as_fd()
    }
}
