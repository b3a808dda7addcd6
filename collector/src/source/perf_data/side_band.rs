//! Turns the kernel's records, other than samples, into events: one for one.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use perf_event_open_sys::bindings as perf;

use super::attribute::Stamp;
use super::dating;
use super::description::{Description, is_guest, mode};
use super::fields::Fields;
use super::kernel::{self, Kernel};
use super::stream::Record;
use crate::address::{FileOffset, RunAddress};
use crate::event::{BuildId, EventKind, Inode, MappedFile, Mapping, Pid};
use crate::source::PerfFields;

const MAX_SHARED_FILES: usize = 1 << 16;
/// The kernel's own limit.
const MAX_PID: Pid = 1 << 22;
/// In place of `PROT_EXEC`, simpleperf marks the code of Android's JIT so.
const SIMPLEPERF_JIT: u32 = 0x4000;

type FileKey = (Box<[u8]>, Option<Inode>, Option<BuildId>);

#[derive(Default)]
pub struct SideBand {
    pub kernel: Kernel,
    files: HashMap<FileKey, Arc<MappedFile>>,
    /// Looked up once.
    vdso: Option<Option<BuildId>>,
    /// The processes that have user code, unlike the kernel's threads.
    pub programs: HashSet<Pid>,
    /// The time of the earliest record that has one.
    pub began: Option<u64>,
}

impl SideBand {
    /// `None` if the record is too short. What it says of who and when overrides the stamp.
    pub fn decode(
        &mut self,
        record: Record,
        mut body: Fields<'_>,
        description: &mut Description,
        stamp: &mut Stamp,
        fields: &mut PerfFields,
    ) -> Option<EventKind<'static>> {
        let is_marked = |flag: u32| u32::from(record.misc) & flag != 0;
        Some(match record.kind {
            perf::PERF_RECORD_MMAP | perf::PERF_RECORD_MMAP2 => {
                (stamp.pid, stamp.tid) = (body.u32()?, body.u32()?);
                self.map(record, body, *stamp, description)?
            }
            perf::PERF_RECORD_COMM => {
                (stamp.pid, stamp.tid) = (body.u32()?, body.u32()?);
                let name = body.name();
                if is_marked(perf::PERF_RECORD_MISC_COMM_EXEC) {
                    EventKind::Exec { name }
                } else {
                    EventKind::Name { name }
                }
            }
            perf::PERF_RECORD_FORK | perf::PERF_RECORD_EXIT => {
                let (pid, parent_pid, tid, parent_tid) = (body.u32()?, body.u32()?, body.u32()?, body.u32()?);
                let time = if stamp.time == 0 { body.u64().unwrap_or(0) } else { stamp.time };
                *stamp = Stamp { pid, tid, time, ..*stamp };
                fields.parent = Some((parent_pid, parent_tid));
                if record.kind == perf::PERF_RECORD_EXIT {
                    EventKind::Exit
                } else if time == 0 || is_marked(perf::PERF_RECORD_MISC_FORK_EXEC) {
                    EventKind::Found { parent_pid, parent_tid }
                } else {
                    self.set_program(pid, self.programs.contains(&parent_pid));
                    EventKind::Fork { parent_pid, parent_tid }
                }
            }
            perf::PERF_RECORD_THROTTLE | perf::PERF_RECORD_UNTHROTTLE => {
                (stamp.time, stamp.id, stamp.stream_id) = (body.u64()?, body.u64()?, body.u64()?);
                EventKind::Throttle { paused: record.kind == perf::PERF_RECORD_THROTTLE }
            }
            perf::PERF_RECORD_LOST => {
                stamp.id = body.u64()?;
                EventKind::Lost { count: body.u64()? }
            }
            perf::PERF_RECORD_READ => {
                (stamp.pid, stamp.tid) = (body.u32()?, body.u32()?);
                EventKind::Read
            }
            perf::PERF_RECORD_SWITCH | perf::PERF_RECORD_SWITCH_CPU_WIDE => {
                let other =
                    if record.kind == perf::PERF_RECORD_SWITCH { None } else { Some((body.u32()?, body.u32()?)) };
                EventKind::Switch { leaving: is_marked(perf::PERF_RECORD_MISC_SWITCH_OUT), other }
            }
            _ => return None,
        })
    }

    fn set_program(&mut self, pid: Pid, has_program: bool) {
        if has_program && pid <= MAX_PID {
            self.programs.insert(pid);
        } else {
            self.programs.remove(&pid);
        }
    }

    fn map(
        &mut self,
        record: Record,
        mut body: Fields<'_>,
        Stamp { pid, time, .. }: Stamp,
        about: &mut Description,
    ) -> Option<EventKind<'static>> {
        let is_marked = |flag: u32| u32::from(record.misc) & flag != 0;
        let (mut start, len, mut pgoff) = (body.u64()?, body.u64()?, body.u64()?);
        let end = start.saturating_add(len);
        let (mut inode, mut build_id, mut is_code) = (None, None, !is_marked(perf::PERF_RECORD_MISC_MMAP_DATA));
        if record.kind == perf::PERF_RECORD_MMAP2 {
            let mut identity = body.take(24)?;
            if is_marked(perf::PERF_RECORD_MISC_MMAP_BUILD_ID) {
                let id = &identity.rest[4..][..identity.rest[0].min(20).into()];
                build_id = (!id.is_empty()).then(|| BuildId(id.into()));
            } else {
                let (major, minor) = (identity.u32()?, identity.u32()?);
                inode = Some(Inode { major, minor, number: identity.u64()?, generation: identity.u64()? });
            }
            // Tools that make records up may leave the protection at zero.
            let (protection, _flags) = (body.u32()?, body.u32()?);
            is_code &= protection == 0 || protection & (libc::PROT_EXEC as u32 | SIMPLEPERF_JIT) != 0;
        }
        let path = body.path()?;
        let path = path.strip_suffix(b" (deleted)").unwrap_or(path);
        // Old kernels give the vDSO's address as its offset.
        if path == b"[vdso]" && pgoff == start {
            pgoff = 0;
        }
        let is_kernel = mode(record.misc) == perf::PERF_RECORD_MISC_KERNEL;
        if is_kernel {
            self.kernel.map(path, start..end, pgoff);
            // With `--buildid-mmap`, only this record has the build id of the kernel or of a module.
            let listed_as = if path.starts_with(kernel::IMAGE) { kernel::IMAGE } else { path };
            if let Some(id) = build_id.as_ref().filter(|_| !about.build_ids.contains_key(listed_as)) {
                about.add_build_id(record.misc, listed_as, &id.0)?;
            }
            if (start..end).contains(&pgoff) {
                (start, pgoff) = (pgoff, 0);
            }
        }
        let build_id = match build_id.or_else(|| about.build_ids.get(path).cloned()) {
            // A 32-bit program has another vDSO under the same name, which an empty id keeps from being mistaken.
            _ if path == b"[vdso]" && end <= u32::MAX.into() => Some(BuildId(Box::default())),
            None if path == b"[vdso]" => self.vdso.get_or_insert_with(|| kernel::vdso_build_id(about)).clone(),
            known => known,
        };
        // What was mapped before the recording began has no time.
        let time = if time == 0 { self.began } else { Some(time) };
        let file = self.file((path.into(), inode, build_id), time, about);
        // Android's interpreter runs what is mapped as data.
        let is_code = is_code || file.symbols.as_ref().is_some_and(|symbols| symbols.is_interpreted);
        let is_code = is_code && !is_kernel && !is_guest(record.misc);
        let mapping = Mapping { start: RunAddress(start), end: RunAddress(end), pgoff: FileOffset(pgoff), file };
        if is_code {
            self.set_program(pid, true);
        }
        Some(if is_code { EventKind::Map(mapping) } else { EventKind::OtherMap(mapping) })
    }

    fn file(&mut self, key: FileKey, time: Option<u64>, about: &Description) -> Arc<MappedFile> {
        if self.files.len() == MAX_SHARED_FILES {
            self.files.clear();
        }
        let file = self.files.entry(key).or_insert_with_key(|(path, inode, build_id)| {
            Arc::new(MappedFile {
                path: OsStr::from_bytes(path).into(),
                inode: *inode,
                build_id: build_id.clone(),
                recorded_by: Some(dating::mapped_by(time, about)),
                symbols: about.symbols.get(path).cloned(),
                ..MappedFile::default()
            })
        });
        file.clone()
    }
}
