//! Reads processes from `/proc`. Any of them may be gone at any moment, and no name need be UTF-8.

use std::ffi::OsStr;
use std::fs;
use std::io::{self, BufRead, BufReader, Read};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::wire::MAX_ARGUMENTS;
use super::workers::{Obstacle, waiting_on};
use crate::address::{FileOffset, RunAddress};
use crate::event::{Inode, Pid, names_memory};

/// The most by which a linker lets the address of a segment run ahead of its offset in the file.
const MAX_SEGMENT_SHIFT: u64 = 8 << 20;
const MAX_ENCLOSED: usize = 64;

/// An executable mapping as the kernel reports it, before its file is opened.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Region {
    pub start: RunAddress,
    pub end: RunAddress,
    pub pgoff: FileOffset,
    pub inode: Inode,
    pub path: PathBuf,
}

impl Region {
    pub fn range(&self) -> Range<RunAddress> {
        self.start..self.end
    }

    /// Whether no file backs it. That also holds for the vDSO.
    pub fn is_memory(&self) -> bool {
        names_memory(self.path.as_os_str().as_bytes())
    }

    /// The vDSO is memory too, but is opened like a file. On aarch64 it often lies where the loader was first mapped.
    pub fn is_anonymous(&self) -> bool {
        self.is_memory() && self.path != Path::new("[vdso]")
    }
}

/// Anonymous code that lies among the segments of a file, as does code that was moved to huge pages.
#[derive(Debug)]
pub struct Enclosed {
    pub range: Range<RunAddress>,
    /// The mapping of that file which follows it. It need not be executable.
    pub next: Region,
}

/// The executable part of an address space.
#[derive(Debug, Default)]
pub struct Code {
    pub regions: Vec<Region>,
    pub enclosed: Vec<Enclosed>,
    /// The anonymous regions since the last mapping of a file.
    unplaced: Vec<Range<RunAddress>>,
}

impl Code {
    fn add_line(&mut self, line: &[u8]) {
        if !self.unplaced.is_empty()
            && let Some(next) = parse_mapping(line, |_| true).filter(|next| !next.is_memory())
        {
            let file_start = next.start.0.saturating_sub(next.pgoff.0).saturating_sub(MAX_SEGMENT_SHIFT);
            let within = self.unplaced.drain(..).filter(|range| next.pgoff.0 != 0 && file_start < range.end.0);
            let room = MAX_ENCLOSED - self.enclosed.len();
            self.enclosed.extend(within.take(room).map(|range| Enclosed { range, next: next.clone() }));
        }
        if let Some(region) = parse_region(line) {
            if region.is_anonymous() {
                self.unplaced.push(region.range());
            }
            self.regions.push(region);
        }
    }
}

#[derive(Debug)]
pub struct ProcessState {
    pub name: Arc<str>,
    pub threads: Vec<(Pid, Arc<str>)>,
    pub parent: Option<Pid>,
    pub arguments: Arc<[String]>,
    /// A thread through which the address space can be seen: the main one's view is empty once it has exited.
    pub witness: Pid,
    /// The main program's first.
    pub regions: Vec<Region>,
    pub enclosed: Vec<Enclosed>,
}

/// The kernel marks a path so whether or not that is also part of the file's name.
pub fn mapped_path(path: &[u8]) -> PathBuf {
    OsStr::from_bytes(path.strip_suffix(b" (deleted)").unwrap_or(path)).into()
}

fn numbered_entries(directory: String) -> impl Iterator<Item = Pid> {
    fs::read_dir(directory).into_iter().flatten().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
}

pub fn processes() -> impl Iterator<Item = Pid> {
    numbered_entries("/proc".into())
}

pub fn threads(pid: Pid) -> impl Iterator<Item = Pid> {
    numbered_entries(format!("/proc/{pid}/task"))
}

/// From `status` rather than `stat`, whose reader waits for as long as the process is stuck in an exec.
fn status_field<T: std::str::FromStr>(path: String, key: &str) -> Option<T> {
    let status = fs::read(path).ok()?;
    String::from_utf8_lossy(&status)
        .lines()
        .find_map(|line| line.strip_prefix(key)?.split_whitespace().next()?.parse().ok())
}

pub fn process_of(tid: Pid) -> Option<Pid> {
    status_field(format!("/proc/{tid}/status"), "Tgid:")
}

/// The letter that `ps` shows.
pub fn state_of(pid: Pid, tid: Pid) -> Option<char> {
    status_field(format!("/proc/{pid}/task/{tid}/status"), "State:")
}

/// A thread that cannot be asked, for want of descriptors, say, is taken to be running.
pub fn has_ended(tid: Pid) -> bool {
    matches!(state_of(tid, tid), Some('Z' | 'X')) || matches!(fs::exists(format!("/proc/{tid}")), Ok(false))
}

pub fn parent_of(pid: Pid) -> Option<Pid> {
    status_field(format!("/proc/{pid}/status"), "PPid:")
}

/// The effective user id.
pub fn owner_of(pid: Pid) -> Option<u32> {
    Some(fs::metadata(format!("/proc/{pid}")).ok()?.uid())
}

pub fn name_of(pid: Pid, tid: Pid) -> Option<Arc<str>> {
    let comm = fs::read(format!("/proc/{pid}/task/{tid}/comm")).ok()?;
    Some(String::from_utf8_lossy(comm.strip_suffix(b"\n").unwrap_or(&comm)).into())
}

/// `None` if the process is gone, or so stuck that its maps cannot be read.
pub fn read_process(pid: Pid, with_lineage: bool) -> Option<ProcessState> {
    let threads: Vec<_> = threads(pid).filter_map(|tid| Some((tid, name_of(pid, tid)?))).collect();
    let mut views = threads.iter().take(8).map(|&(tid, _)| Some((tid, code(tid)?)));
    let first_view = views.find(|view| view.as_ref().is_none_or(|(_, code)| !code.regions.is_empty()));
    let (witness, Code { mut regions, enclosed, .. }) = first_view.unwrap_or(Some((pid, Code::default())))?;
    if let Ok(Ok(program)) = waiting_on(Obstacle::AddressSpace, || fs::read_link(format!("/proc/{witness}/exe"))) {
        let program = mapped_path(program.as_os_str().as_bytes());
        let is_within =
            |region: &Region| enclosed.iter().any(|it| it.range == region.range() && it.next.path == program);
        regions.sort_by_key(|region| region.path != program && !is_within(region));
    }
    let (mut parent, mut text) = (None, Vec::new());
    if with_lineage {
        parent = parent_of(pid);
        text = command_line(witness).unwrap_or_default();
    }
    let name = name_of(pid, pid)?;
    Some(ProcessState { name, threads, parent, arguments: split_arguments(&text), witness, regions, enclosed })
}

/// It is read from the process's own memory. `None` if the process is stuck.
pub fn command_line(tid: Pid) -> Option<Vec<u8>> {
    let mut text = Vec::new();
    let read = || fs::File::open(format!("/proc/{tid}/cmdline"))?.take(MAX_ARGUMENTS as u64).read_to_end(&mut text);
    waiting_on(Obstacle::AddressSpace, read).is_ok().then_some(text)
}

/// From the bytes of `/proc/PID/cmdline`, where each ends in a NUL unless it was cut.
pub fn split_arguments(text: &[u8]) -> Arc<[String]> {
    String::from_utf8_lossy(text).split_terminator('\0').map(String::from).collect()
}

/// Empty if the thread is gone, and `None` if its process is stuck.
pub fn code(tid: Pid) -> Option<Code> {
    let opened = waiting_on(Obstacle::AddressSpace, || fs::File::open(format!("/proc/{tid}/maps"))).ok()?;
    let mut code = Code::default();
    let Ok(maps) = opened else { return Some(code) };
    for line in BufReader::new(Maps(maps)).split(b'\n') {
        match line {
            Ok(line) => code.add_line(&line),
            Err(error) if error.kind() == io::ErrorKind::TimedOut => return None,
            Err(_) => break,
        }
    }
    Some(code)
}

/// Those of [`code`].
pub fn regions(tid: Pid) -> Option<Vec<Region>> {
    Some(code(tid)?.regions)
}

/// Each read is a call of its own, so that a long list is not taken for a stuck process.
struct Maps(fs::File);

impl Read for Maps {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        waiting_on(Obstacle::AddressSpace, || self.0.read(buffer)).unwrap_or(Err(io::ErrorKind::TimedOut.into()))
    }
}

/// Reads `START-END PERMISSIONS OFFSET MAJOR:MINOR INODE PATH`, if it is executable.
pub fn parse_region(line: &[u8]) -> Option<Region> {
    parse_mapping(line, |permissions| permissions.contains('x'))
}

fn parse_mapping(line: &[u8], is_wanted: fn(&str) -> bool) -> Option<Region> {
    let mut fields = line.splitn(6, |&byte| byte == b' ');
    let mut text = || std::str::from_utf8(fields.next()?).ok();
    let hex = |digits| u64::from_str_radix(digits, 16).ok();
    let (start, end) = text()?.split_once('-')?;
    if !is_wanted(text()?) {
        return None;
    }
    let (pgoff, (major, minor), number) = (hex(text()?)?, text()?.split_once(':')?, text()?.parse().ok()?);
    let path = fields.next().unwrap_or_default().trim_ascii_start();
    Some(Region {
        start: RunAddress(hex(start)?),
        end: RunAddress(hex(end)?),
        pgoff: FileOffset(pgoff),
        inode: Inode { major: hex(major)? as u32, minor: hex(minor)? as u32, number, generation: 0 },
        // Perf's name for it, so that both tell of one mapping alike.
        path: if path.is_empty() { "//anon".into() } else { mapped_path(&unescape(path, b"\\012", b'\n')) },
    })
}

fn unescape(text: &[u8], escape: &[u8], byte: u8) -> Vec<u8> {
    let (mut plain, mut done) = (Vec::with_capacity(text.len()), 0);
    for found in memchr::memmem::find_iter(text, escape) {
        plain.extend_from_slice(&text[done..found]);
        plain.push(byte);
        done = found + escape.len();
    }
    plain.extend_from_slice(&text[done..]);
    plain
}

/// The folders that may stand for a cgroup, given its path as `/proc/PID/cgroup` shows it.
pub fn cgroup_folders(path: &Path) -> Vec<PathBuf> {
    folders_among(&fs::read("/proc/self/mountinfo").unwrap_or_default(), path)
}

/// A mount may show only a subtree, which its fourth field names. Failing those, the path counts from a mount's top.
fn folders_among(mountinfo: &[u8], path: &Path) -> Vec<PathBuf> {
    let plain = |field: &[u8]| {
        let escapes = [(b"\\040", b' '), (b"\\011", b'\t'), (b"\\012", b'\n'), (b"\\134", b'\\')];
        let text = escapes.into_iter().fold(field.to_vec(), |text, (escape, byte)| unescape(&text, escape, byte));
        PathBuf::from(OsStr::from_bytes(&text))
    };
    let lines =
        mountinfo.split(|&byte| byte == b'\n').filter(|line| memchr::memmem::find(line, b" - cgroup2 ").is_some());
    let mounts = lines.filter_map(|line| {
        let mut fields = line.split(|&byte| byte == b' ').skip(3).map(plain);
        Some((fields.next()?, fields.next()?))
    });
    let path = Path::new("/").join(path);
    let below = |root: &Path, point: PathBuf| Some(point.join(path.strip_prefix(root).ok()?));
    let exact = mounts.clone().filter_map(|(root, point)| below(&root, point));
    exact.chain(mounts.filter_map(|(_, point)| below("/".as_ref(), point))).collect()
}

/// The processes in a cgroup and in all below it.
pub fn cgroup_members(root: &Path) -> Vec<Pid> {
    let (mut members, mut unread) = (Vec::new(), vec![root.to_owned()]);
    while let Some(cgroup) = unread.pop() {
        let listed = fs::read_to_string(cgroup.join("cgroup.procs")).unwrap_or_default();
        // Those outside our pid namespace are listed as 0.
        members.extend(listed.lines().filter_map(|pid| pid.parse::<Pid>().ok()).filter(|&pid| pid != 0));
        let entries = fs::read_dir(&cgroup).into_iter().flatten().flatten();
        unread.extend(
            entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).map(|entry| entry.path()),
        );
    }
    members
}

#[cfg(test)]
mod tests {
    use super::*;

    fn path_in(line: &[u8]) -> Vec<u8> {
        parse_region(line).unwrap().path.into_os_string().into_encoded_bytes()
    }

    #[test]
    fn a_line_of_maps_gives_its_range_offset_and_inode() {
        let region = parse_region(b"7f10-7f2f r-xp 00026000 103:0a 1234      /usr/lib/libc.so.6").unwrap();
        let inode = Inode { major: 0x103, minor: 10, number: 1234, generation: 0 };
        let (start, end, pgoff) = (RunAddress(0x7f10), RunAddress(0x7f2f), FileOffset(0x26000));
        assert_eq!(region, Region { start, end, pgoff, inode, path: "/usr/lib/libc.so.6".into() });
        assert_eq!(parse_region(b"7f10-7f2f rw-p 00026000 fe:00 1234      /usr/lib/libc.so.6"), None);
    }

    #[test]
    fn anonymous_code_is_enclosed_only_if_a_later_part_of_a_file_follows_it_closely() {
        let maps = "1000-2000 r--p 0 8:1 5 /app\n\
                    2000-4000 r-xp 0 0:0 0 \n\
                    4000-5000 r--p 3000 8:1 5 /app\n\
                    6000-7000 rwxp 0 0:0 0 \n\
                    7000-8000 r--p 0 8:1 6 /library\n\
                    9000-a000 rwxp 0 0:0 0 \n\
                    7f000000-7f001000 r--p 1000 8:1 7 /data";
        let mut code = Code::default();
        maps.lines().for_each(|line| code.add_line(line.as_bytes()));
        let enclosed: Vec<_> = code.enclosed.iter().map(|it| (it.range.start.0, it.next.start.0)).collect();
        assert_eq!((code.regions.len(), enclosed), (3, vec![(0x2000, 0x4000)]));
    }

    #[test]
    fn odd_paths_come_through_whole() {
        assert_eq!(path_in(b"1-2 r-xp 0 0:1 5    /a b/c  d \xff "), b"/a b/c  d \xff ");
        assert_eq!(path_in(b"1-2 r-xp 0 0:1 5    /a\\012b (deleted)"), b"/a\nb");
        assert_eq!(path_in(b"1-2 rwxp 0 0:0 0 "), b"//anon");
    }

    #[test]
    fn a_cgroup_is_found_in_a_mount_of_its_subtree_at_an_odd_path() {
        let mounts = b"30 1 0:26 /other /a rw - cgroup2 none rw\n\
                       31 1 0:27 / /tmp rw - tmpfs cgroup2 rw\n\
                       32 1 0:26 /pods /b\\040c\\134040\\011 rw shared:4 - cgroup2 none rw\n";
        assert_eq!(folders_among(mounts, "/pods/web".as_ref())[0], Path::new("/b c\\040\t/web"));
        assert_eq!(folders_among(mounts, "web".as_ref())[0], Path::new("/a/web"));
    }

    #[test]
    fn our_own_process_is_read_with_its_program_first() {
        let state = read_process(std::process::id(), true).unwrap();
        assert_eq!(*state.arguments, std::env::args().collect::<Vec<_>>());
        assert_eq!(state.regions[0].path, std::env::current_exe().unwrap());
        assert!(state.regions.iter().any(|region| region.path == Path::new("[vdso]")));
        assert_eq!(state.parent, Some(std::os::unix::process::parent_id()));
    }
}
