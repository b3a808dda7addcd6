//! Opens and caches files by identity: ELF segments, unwind tables and debug files.

mod contents;
mod debug_file;
mod elf;
mod files;
mod open;
mod read_only;
mod section;
pub mod watchdog;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

pub use contents::Contents;
pub use debug_file::{DebugFinder, Located, mini_debug_info};
pub use elf::{Elf, Section};
pub use files::Files;
pub use section::SectionData;

use crate::address::{FileOffset, LinkAddress};
use crate::event::{Arch, BuildId, OpenFailure, Waiting, WouldWait};

/// Unique to one loaded [`Binary`], and never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct BinaryId(pub u64);

/// Where to look for debug files, beyond the usual places.
#[derive(Clone, Debug, Default)]
pub struct DebugSearch {
    pub directories: Vec<PathBuf>,
    pub debuginfod_urls: Vec<String>,
}

/// Why a file cannot be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unusable {
    #[error("no file backs this memory")]
    Anonymous,
    #[error(transparent)]
    Unopened(#[from] OpenFailure),
    #[error("{0}")]
    Io(io::ErrorKind),
    #[error("its file system did not answer")]
    Stalled,
    #[error("it is not a little-endian ELF file")]
    NotElf,
    #[error("it is shorter than its headers say")]
    Truncated,
    #[error("{0}")]
    Malformed(&'static str),
    #[error("one of its sections is too large")]
    TooLarge,
    #[error("it was rewritten while in use")]
    Changed,
    #[error("it is from another build")]
    OtherBuild,
}

impl From<io::Error> for Unusable {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::UnexpectedEof => Self::Truncated,
            kind => Self::Io(kind),
        }
    }
}

/// An executable or a shared library.
pub struct Binary {
    pub id: BinaryId,
    pub arch: Arch,
    pub entry: LinkAddress,
    pub build_id: Option<BuildId>,
    pub file: Located,
    pages: read_only::Pages,
}

impl Binary {
    fn load(path: PathBuf, contents: Contents, _search: &DebugSearch) -> Result<Self, Unusable> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let file = Located { elf: Arc::new(Elf::parse(contents)?), path };
        let elf = &file.elf;
        let arch = match (elf.machine, elf.is_64) {
            (object::elf::EM_X86_64, true) => Arch::X86_64,
            (object::elf::EM_AARCH64, true) => Arch::Aarch64,
            _ => Arch::Other,
        };
        elf.contents.check_unchanged()?;
        Ok(Self {
            id: BinaryId(NEXT_ID.fetch_add(1, Ordering::Relaxed)),
            arch,
            entry: elf.entry,
            build_id: elf.build_id.clone(),
            pages: read_only::Pages::default(),
            file,
        })
    }

    /// As the first process to map it saw it.
    pub fn path(&self) -> &Path {
        &self.file.path
    }

    pub fn link_address(&self, offset: FileOffset) -> Option<LinkAddress> {
        self.file.elf.link_address(offset)
    }

    /// Fills `buffer` from a segment that the process cannot write to. False if the bytes are not in one.
    pub fn read_only(&self, address: LinkAddress, buffer: &mut [u8], waiting: Waiting) -> Result<bool, WouldWait> {
        self.pages.read(&self.file.elf, address, buffer, waiting)
    }

    fn bytes_in_memory(&self) -> usize {
        self.file.elf.bytes_in_memory() + self.pages.bytes_in_memory()
    }
}
