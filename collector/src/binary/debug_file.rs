//! Finds the files that hold a binary's debug data, where gdb looks for them, and checks that they belong to it.
//!
//! A path that a binary names is followed only inside the root of the process that mapped it. Outside that root only
//! the debug directories are searched, with names that cannot lead out of them. A file that another user's
//! binary leads to is used only if that user could read it.

use std::ffi::OsStr;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;

use super::contents::Contents;
use super::elf::Elf;
use super::watchdog::blocking;
use super::{DebugSearch, Unusable, open};
use crate::event::{BuildId, OpenFile};
use crate::memory_budget;
use crate::permission::could_open;

const SYSTEM_DIRECTORY: &str = "/usr/lib/debug";
const MAX_LINK: u64 = 4096 + 64;
const MAX_CHECKSUMMED: u64 = 8 << 30;
const MAX_MINI_DEBUG_INFO: usize = 128 << 20;
const MAX_MINI_DEBUG_INFO_IN_AGENT: usize = 16 << 20;
/// Enough for `xz -9`. No more of it is touched than is unpacked.
const MAX_XZ_MEMORY_KIB: u32 = 80 << 10;

/// An ELF file and where it was found, which is where the paths that it names start from.
#[derive(Clone, Debug)]
pub struct Located {
    pub elf: Arc<Elf>,
    pub path: PathBuf,
}

impl Located {
    fn root(&self) -> Option<&Arc<OwnedFd>> {
        self.elf.contents.file()?.root.as_ref()
    }

    /// `/proc` tells the paths of a process in a `chroot` as we see them, not as it does.
    fn path_in_root(&self) -> PathBuf {
        let root = self.root().and_then(|root| std::fs::read_link(format!("/proc/self/fd/{}", root.as_raw_fd())).ok());
        let inside = root.and_then(|root| self.path.strip_prefix(root).ok());
        inside.map_or_else(|| self.path.clone(), |inside| Path::new("/").join(inside))
    }

    fn beside(&self, path: impl AsRef<Path>) -> Place {
        let path = self.path_in_root().parent().unwrap_or(Path::new("/")).join(path);
        Place { root: self.root().cloned(), path, author: self.elf.author }
    }

    /// A section that holds a path, a zero byte, and something to check the file at that path against.
    fn link(&self, section: &str) -> Option<(PathBuf, Bytes)> {
        let bytes = self.elf.stored(self.elf.section(section)?).ok()?.read_up_to(0, MAX_LINK).ok()?;
        let end = memchr::memchr(0, &bytes)?;
        Some((OsStr::from_bytes(&bytes[..end]).into(), bytes.slice(end + 1..)))
    }

    /// The path and build id of the file of DWARF that dwz has made this one share with others.
    pub fn supplement_link(&self) -> Option<(PathBuf, BuildId)> {
        self.link(".gnu_debugaltlink").map(|(path, id)| (path, BuildId(id[..].into())))
    }
}

struct Place {
    root: Option<Arc<OwnedFd>>,
    path: PathBuf,
    /// The other user who chose the path, or can choose what is there.
    author: Option<u32>,
}

impl Place {
    fn open(&self) -> Result<Arc<OpenFile>, Unusable> {
        let open = open::regular_file(self.root.as_ref(), &self.path)?;
        let is_allowed = self.author.is_none_or(|uid| blocking(|| could_open(uid, &open.file, self.root.as_deref())));
        if is_allowed { Ok(open) } else { Err(Unusable::Malformed("the binary's owner may not read it")) }
    }
}

/// One search on behalf of one binary.
pub struct DebugFinder<'a> {
    binary: &'a Located,
    search: &'a DebugSearch,
    /// The first file that was in the right place but could not be used, and why.
    pub ignored: Option<(PathBuf, Unusable)>,
}

impl<'a> DebugFinder<'a> {
    pub fn new(binary: &'a Located, search: &'a DebugSearch) -> Self {
        Self { binary, search, ignored: None }
    }

    /// The binary's separate debug file on this machine, by build id or else by debuglink.
    pub fn separate(&mut self) -> Option<Located> {
        let id = self.binary.elf.build_id.as_ref();
        id.and_then(|id| self.by_build_id(id)).or_else(|| self.by_debuglink()).or_else(|| self.by_name(id?))
    }

    /// The dwz file that `holder` refers to, on this machine.
    pub fn supplement(&mut self, holder: &Located) -> Option<Located> {
        let (path, id) = holder.supplement_link()?;
        let mut places = Vec::new();
        // A debug file in our root may have been chosen by a process in another, which must not get to name our files.
        if holder.root().is_some() || self.binary.root().is_none() {
            places.push(holder.beside(&path));
        }
        let tail: PathBuf = path.iter().skip_while(|part| *part != ".dwz").collect();
        places.extend(self.in_directories(&tail));
        places.extend(path.file_name().into_iter().flat_map(|name| self.in_directories(name.as_ref())));
        self.first(places, |elf| elf.build_id.as_ref() == Some(&id)).or_else(|| self.by_build_id(&id))
    }

    /// The `.dwp` package of the binary's split DWARF. Its units are checked one by one as they are used.
    pub fn package(&mut self) -> Option<Located> {
        let mut name = self.binary.path.file_name()?.to_owned();
        name.push(".dwp");
        let mut places = vec![self.binary.beside(&name)];
        places.extend(self.in_directories(name.as_ref()));
        self.first(places, |elf| elf.section(".debug_cu_index").is_some())
    }

    /// The `.dwo` file of a unit compiled in `directory`. `belongs` checks its unit id.
    pub fn split_unit(&mut self, directory: &Path, name: &Path, belongs: impl FnMut(&Elf) -> bool) -> Option<Located> {
        let file_name = name.file_name()?;
        let mut places = vec![self.binary.beside(directory.join(name)), self.binary.beside(file_name)];
        places.extend(self.in_directories(name));
        places.extend(self.in_directories(file_name.as_ref()));
        self.first(places, belongs)
    }

    /// The file at a path of our own, if it has this build id.
    pub fn at(&mut self, path: PathBuf, id: &BuildId) -> Option<Located> {
        self.first(vec![Place { root: None, path, author: None }], |elf| elf.build_id.as_ref() == Some(id))
    }

    pub fn has_build_id(path: &Path, id: &BuildId) -> bool {
        let elf = open::regular_file(None, path).and_then(|file| Elf::parse(file.into()));
        elf.is_ok_and(|elf| elf.build_id.as_ref() == Some(id))
    }

    /// An unstripped copy or a `.debug` file, which a user can put in a debug directory without arranging anything.
    fn by_name(&mut self, id: &BuildId) -> Option<Located> {
        let name = Path::new(self.binary.path.file_name()?);
        let mut places = self.in_directories(&name.with_added_extension("debug"));
        places.extend(self.in_directories(name));
        places.retain(|place| place.path != self.binary.path);
        self.first(places, |elf| elf.build_id.as_ref() == Some(id))
    }

    fn by_build_id(&mut self, id: &BuildId) -> Option<Located> {
        let hex = id.to_string();
        let (folder, rest) = hex.split_at_checked(2)?;
        let places = self.in_directories(format!(".build-id/{folder}/{rest}.debug").as_ref());
        self.first(places, |elf| elf.build_id.as_ref() == Some(id))
    }

    fn by_debuglink(&mut self) -> Option<Located> {
        let binary = self.binary;
        let (link, rest) = binary.link(".gnu_debuglink")?;
        let checksum = u32::from_le_bytes(*rest.last_chunk()?);
        let name = Path::new(link.file_name()?);
        let mut places = vec![binary.beside(name), binary.beside(Path::new(".debug").join(name))];
        let mirrored = binary.beside(name).path;
        places.extend(self.in_directories(mirrored.strip_prefix("/").unwrap_or(&mirrored)));
        // Where /lib is a link to /usr/lib, packages may still install under the short name.
        places.extend(mirrored.strip_prefix("/usr").into_iter().flat_map(|short| self.in_directories(short)));
        places.extend(self.in_directories(name));
        // The link often has the binary's own name.
        let own = binary.path_in_root();
        places.retain(|place| place.path != own);
        self.first(places, |elf| match (&elf.build_id, &binary.elf.build_id) {
            (Some(found), Some(wanted)) => found == wanted,
            _ => crc32(&elf.contents) == Some(checksum),
        })
    }

    /// A relative path under each debug directory: the user's, the process's own, and this machine's.
    fn in_directories(&self, path: &Path) -> Vec<Place> {
        if path.as_os_str().is_empty() || !path.components().all(|part| matches!(part, Component::Normal(_))) {
            return Vec::new();
        }
        let system = Path::new(SYSTEM_DIRECTORY);
        let given = self.search.directories.iter().map(|directory| (None, directory.as_path()));
        let theirs = self.binary.root().map(|root| (Some(root.clone()), system));
        let all = given.chain(theirs).chain([(None, system)]);
        let place = |(root, directory): (Option<Arc<OwnedFd>>, &Path)| {
            let author = root.as_ref().and(self.binary.elf.author);
            Place { root, path: directory.join(path), author }
        };
        all.map(place).collect()
    }

    fn first(&mut self, places: Vec<Place>, mut belongs: impl FnMut(&Elf) -> bool) -> Option<Located> {
        places.into_iter().find_map(|place| {
            let reason = match place.open().and_then(|file| Elf::parse(file.into())) {
                Ok(elf) if belongs(&elf) => return Some(Located { elf: Arc::new(elf), path: place.path }),
                Ok(_) => Unusable::OtherBuild,
                Err(Unusable::Io(io::ErrorKind::NotFound | io::ErrorKind::NotADirectory)) => return None,
                Err(reason) => reason,
            };
            self.ignored.get_or_insert((place.path, reason));
            None
        })
    }
}

/// The symbol table that some distributions keep, compressed with xz, inside a stripped binary.
pub fn mini_debug_info(elf: &Elf) -> Result<Option<Elf>, Unusable> {
    let Some(section) = elf.section(".gnu_debugdata") else { return Ok(None) };
    let mut unpacked = Vec::new();
    let reader = lzma_rust2::XzReader::new_mem_limit(elf.stored(section)?.stream(), false, MAX_XZ_MEMORY_KIB);
    let limit = memory_budget::choose_fixed(MAX_MINI_DEBUG_INFO, MAX_MINI_DEBUG_INFO_IN_AGENT);
    match reader.take(limit as u64 + 1).read_to_end(&mut unpacked) {
        Ok(size) if size > limit => Err(Unusable::TooLarge),
        Ok(_) => Elf::parse(Bytes::from(unpacked).into()).map(Some),
        Err(_) => Err(Unusable::Malformed("its MiniDebugInfo is corrupt")),
    }
}

fn crc32(contents: &Contents) -> Option<u32> {
    const PIECE: u64 = 64 << 10;
    let size = Some(contents.size()).filter(|&size| size <= MAX_CHECKSUMMED)?;
    let mut hasher = crc32fast::Hasher::new();
    for offset in (0..size).step_by(PIECE as usize) {
        hasher.update(&contents.read_up_to(offset, PIECE).ok()?);
    }
    Some(hasher.finalize())
}
