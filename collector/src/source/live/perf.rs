//! Perf events: those that fire BPF programs, and the one on each CPU that reports maps, forks, execs and exits.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicU64, Ordering};

use memmap2::{MmapOptions, MmapRaw};
use perf_event_open_sys::{bindings as perf, ioctls, perf_event_open};

use super::LiveError;
use super::error::failed;
use super::target::Cgroup;
use super::wire::Cookie;

/// Room for about 2,000 records from one CPU.
const SIDE_BAND_BYTES: usize = 256 << 10;
/// The largest side-band record: a mapping with a path of `PATH_MAX`.
const LARGEST_RECORD: u64 = 4096 + 128;

/// Of an event that is not yet enabled.
pub fn attributes(kind: u32, config: u64) -> perf::perf_event_attr {
    let mut attributes = perf::perf_event_attr {
        type_: kind,
        size: size_of::<perf::perf_event_attr>() as u32,
        config,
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

/// What a system call returned that makes a descriptor.
///
/// # Safety
/// Nothing else may own the descriptor.
pub unsafe fn owned(result: libc::c_long) -> io::Result<OwnedFd> {
    // SAFETY: the caller vouches for it.
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(unsafe { OwnedFd::from_raw_fd(result as i32) }) }
}

pub struct PerfEvent {
    link: Option<OwnedFd>,
    fd: OwnedFd,
}

impl PerfEvent {
    /// Per CPU rather than per task: a task's own event starts a fresh period, and misses short processes.
    pub fn open(attributes: perf::perf_event_attr, cpu: u32, cgroup: Option<&Cgroup>) -> Result<Self, LiveError> {
        let (scope, flags) =
            cgroup.map_or((-1, 0), |cgroup| (cgroup.directory.as_raw_fd(), perf::PERF_FLAG_PID_CGROUP));
        Self::open_in(attributes, scope, cpu as i32, flags).map_err(|error| match (cgroup, error.raw_os_error()) {
            (Some(cgroup), Some(libc::EBADF | libc::ENOENT)) => LiveError::Cgroup {
                path: cgroup.path.clone(),
                reason: io::Error::new(
                    io::ErrorKind::InvalidInput,
                    "its hierarchy does not have the perf_event controller",
                ),
            },
            _ => failed("perf_event_open")(error),
        })
    }

    pub fn open_in(mut attributes: perf::perf_event_attr, scope: i32, cpu: i32, flags: u32) -> io::Result<Self> {
        let flags = (flags | perf::PERF_FLAG_FD_CLOEXEC).into();
        // SAFETY: `attributes` is as large as it says, the kernel checks what it points to, and the descriptor is new.
        let fd = unsafe { owned(perf_event_open(&mut attributes, scope, cpu, -1, flags).into()) }?;
        Ok(Self { link: None, fd })
    }

    pub fn descriptor(&self) -> RawFd {
        self.fd.as_raw_fd()
    }

    /// Has the event run `program` in place of writing samples.
    pub fn run(&mut self, program: BorrowedFd<'_>, cookie: Cookie) -> Result<(), LiveError> {
        const BPF_LINK_CREATE: libc::c_long = 28;
        const BPF_PERF_EVENT: u32 = 41;
        #[repr(C)]
        struct Request {
            descriptors: [libc::c_int; 2],
            attach_type: u32,
            flags: u32,
            cookie: u64,
        }
        let descriptors = [program.as_raw_fd(), self.fd.as_raw_fd()];
        let request = Request { descriptors, attach_type: BPF_PERF_EVENT, flags: 0, cookie: cookie.0 };
        // SAFETY: the request is the start of a `bpf_attr` for that command, whose result is a new descriptor.
        let link = unsafe { owned(libc::syscall(libc::SYS_bpf, BPF_LINK_CREATE, &request, size_of::<Request>())) };
        self.link = Some(link.map_err(failed("BPF_LINK_CREATE"))?);
        Ok(())
    }

    /// The kernel tells of throttling in an event's ring.
    pub fn report_to(&self, ring: &SideBandRing) -> Result<(), LiveError> {
        // SAFETY: the request takes a descriptor by value.
        let status = unsafe { ioctls::SET_OUTPUT(self.fd.as_raw_fd(), ring.event.fd.as_raw_fd()) };
        check("PERF_EVENT_IOC_SET_OUTPUT", status)
    }

    /// Of an event whose `read_format` asks for just this.
    pub fn time_enabled(&self) -> Option<u64> {
        let mut count_and_time = [0u64; 2];
        rustix::io::read(&self.fd, bytemuck::bytes_of_mut(&mut count_and_time)).ok()?;
        Some(count_and_time[1])
    }

    /// Of an event with no `read_format`. For a clock, it is the nanoseconds that it has run.
    pub fn count(&self) -> Result<u64, LiveError> {
        let mut count = [0; 8];
        rustix::io::read(&self.fd, &mut count).map_err(failed("reading a perf event"))?;
        Ok(u64::from_ne_bytes(count))
    }

    /// The event starts over, so its next sample comes after the whole of `period`.
    pub fn set_period(&self, period: u64) -> Result<(), LiveError> {
        // SAFETY: the request reads one `u64` through the pointer. `ioctls::PERIOD` would pass it by value.
        let status = unsafe { libc::ioctl(self.fd.as_raw_fd(), perf::PERIOD as _, &raw const period) };
        check("PERF_EVENT_IOC_PERIOD", status)
    }

    pub fn enable(&self) -> Result<(), LiveError> {
        // SAFETY: the request takes no pointer.
        check("PERF_EVENT_IOC_ENABLE", unsafe { ioctls::ENABLE(self.fd.as_raw_fd(), 0) })
    }

    /// On return, the program is no longer running for this event.
    pub fn disable(&self) -> Result<(), LiveError> {
        // SAFETY: the request takes no pointer.
        check("PERF_EVENT_IOC_DISABLE", unsafe { ioctls::DISABLE(self.fd.as_raw_fd(), 0) })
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
        let mut attributes = attributes(perf::PERF_TYPE_SOFTWARE, perf::PERF_COUNT_SW_DUMMY.into());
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
            MmapOptions::new().len(page + size).map_raw(event.fd.as_raw_fd()).map_err(failed("mmap of a perf ring"))?;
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
        self.event.fd.as_fd()
    }
}
