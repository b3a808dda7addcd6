//! Decodes perf's side-band records, as `perf_event_open(2)` lays them out, and our own notices.

use std::sync::Arc;

use bytes::Buf;
use perf_event_open_sys::bindings as perf;

use super::procfs::{self, ProcessState, Region};
use super::wire::{Notice, notice};
use crate::address::{FileOffset, RunAddress};
use crate::event::{EventKind, Inode, Pid};

/// The pid, tid and time that end every record.
const TRAILER: usize = 16;

/// News of a process, before we know whether it matters and before its files are opened.
#[derive(Debug)]
pub struct Report {
    pub time: u64,
    pub cpu: u32,
    pub pid: Pid,
    pub tid: Pid,
    pub news: News,
}

#[derive(Debug)]
#[expect(clippy::large_enum_variant, reason = "reports are few, and are soon turned into events")]
pub enum News {
    Mapped(Region),
    /// What `/proc` showed in a reading that began at the report's time.
    State(ProcessState),
    Plain(EventKind<'static>),
}

pub fn decode_all(mut records: &[u8], cpu: u32) -> impl Iterator<Item = Report> {
    let next_record = move || {
        let size = usize::from(records.get(6..)?.try_get_u16_ne().ok()?);
        records.split_off(..size).filter(|_| size >= 8)
    };
    std::iter::from_fn(next_record).filter_map(move |record| decode(record, cpu).ok()?)
}

fn decode(record: &[u8], cpu: u32) -> Result<Option<Report>, bytes::TryGetError> {
    let (mut body, mut trailer) = record.split_at(record.len().saturating_sub(TRAILER));
    let (kind, misc, _size) = (body.try_get_u32_ne()?, u32::from(body.try_get_u16_ne()?), body.try_get_u16_ne()?);
    let (mut pid, mut tid, time) = (trailer.try_get_u32_ne()?, trailer.try_get_u32_ne()?, trailer.try_get_u64_ne()?);
    let news = match kind {
        perf::PERF_RECORD_MMAP2 => {
            (pid, tid) = (body.try_get_u32_ne()?, body.try_get_u32_ne()?);
            let (start, len, pgoff) = (body.try_get_u64_ne()?, body.try_get_u64_ne()?, body.try_get_u64_ne()?);
            let (major, minor) = (body.try_get_u32_ne()?, body.try_get_u32_ne()?);
            let (number, generation) = (body.try_get_u64_ne()?, body.try_get_u64_ne()?);
            let _protection_and_flags = body.try_get_u64_ne()?;
            News::Mapped(Region {
                start: RunAddress(start),
                end: RunAddress(start.saturating_add(len)),
                // Without a file, the kernel puts the address here.
                pgoff: FileOffset(if number == 0 { 0 } else { pgoff }),
                inode: Inode { major, minor, number, generation },
                path: procfs::mapped_path(until_nul(body)),
            })
        }
        perf::PERF_RECORD_COMM => {
            (pid, tid) = (body.try_get_u32_ne()?, body.try_get_u32_ne()?);
            let name: Arc<str> = String::from_utf8_lossy(until_nul(body)).into();
            let is_exec = misc & perf::PERF_RECORD_MISC_COMM_EXEC != 0;
            News::Plain(if is_exec { EventKind::Exec { name } } else { EventKind::Name { name } })
        }
        perf::PERF_RECORD_FORK | perf::PERF_RECORD_EXIT => {
            let (parent_pid, parent_tid);
            (pid, parent_pid) = (body.try_get_u32_ne()?, body.try_get_u32_ne()?);
            (tid, parent_tid) = (body.try_get_u32_ne()?, body.try_get_u32_ne()?);
            News::Plain(if kind == perf::PERF_RECORD_FORK {
                EventKind::Fork { parent_pid, parent_tid }
            } else {
                EventKind::Exit
            })
        }
        perf::PERF_RECORD_THROTTLE => News::Plain(EventKind::Throttle { paused: true }),
        perf::PERF_RECORD_UNTHROTTLE => News::Plain(EventKind::Throttle { paused: false }),
        perf::PERF_RECORD_LOST => {
            let (_id, count) = (body.try_get_u64_ne()?, body.try_get_u64_ne()?);
            News::Plain(EventKind::Lost { count })
        }
        _ => return Ok(None),
    };
    Ok(Some(Report { time, cpu, pid, tid, news }))
}

pub fn decode_notice(record: &[u8]) -> Option<Report> {
    let (notice, text) = record.split_at_checked(size_of::<Notice>())?;
    let Notice { time, pid, tid, kind, value } = bytemuck::pod_read_unaligned(notice);
    let kind = match kind {
        notice::ARGUMENTS => EventKind::Arguments(procfs::split_arguments(text.get(..value as usize)?)),
        notice::EXIT_STATUS => EventKind::ExitStatus(value as i32),
        _ => return None,
    };
    Some(Report { time, cpu: 0, pid, tid, news: News::Plain(kind) })
}

fn until_nul(text: &[u8]) -> &[u8] {
    &text[..memchr::memchr(0, text).unwrap_or(text.len())]
}
