//! Opens and caches files by identity: ELF segments, unwind tables and debug files.

mod allowance;
mod archive;
pub mod cfi;
mod contents;
mod debug_file;
mod debuginfod;
mod demangle;
mod elf;
mod files;
mod find;
pub mod go;
pub mod greenlet;
mod identity;
pub mod open;
mod read_only;
mod section;
mod symbol_table;
mod unwind_sections;
pub mod watchdog;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use allowance::Allowance;
use bytes::Bytes;

pub use contents::Contents;
pub use debug_file::{DebugFinder, Located, mini_debug_info};
pub use debuginfod::{Debuginfod, FetchFailure};
pub use demangle::Demangler;
pub use elf::{Elf, Section};
pub use files::Files;
pub use open::regular_file;
pub use section::SectionData;
pub use symbol_table::{Symbol, SymbolTable};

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
    /// Holds the files that a recording names, as a root does.
    pub symfs: Option<PathBuf>,
}

/// Why a file cannot be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unusable {
    #[error("no file backs this memory")]
    Anonymous,
    #[error(transparent)]
    Unopened(#[from] OpenFailure),
    #[error("{}", OpenFailure::Io(*.0))]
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
    #[error("the tables of other files have used up the memory for them")]
    NoRoom,
    #[error("it was rewritten while in use")]
    Changed,
    #[error("it is from another build")]
    OtherBuild,
    #[error(
        "it may have changed since the recording, which has no build id for it: pass --symfs with the one that ran"
    )]
    Newer,
    #[error("it is not on this machine: pass --symfs with a copy of it")]
    Missing,
}

impl From<io::Error> for Unusable {
    fn from(error: io::Error) -> Self {
        match OpenFailure::from(error) {
            OpenFailure::Io(io::ErrorKind::UnexpectedEof) => Self::Truncated,
            OpenFailure::Io(kind) => Self::Io(kind),
            other => other.into(),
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
    pub cfi: cfi::Cfi,
    pub go: Option<go::GoTable>,
    pub greenlet: greenlet::Greenlet,
    tables: Allowance,
    pages: read_only::Pages,
}

impl Binary {
    fn load(path: PathBuf, contents: Contents, search: &DebugSearch) -> Result<Self, Unusable> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let file = Located { elf: Arc::new(Elf::parse(contents)?), path };
        let elf = &file.elf;
        let arch = match (elf.machine, elf.is_64) {
            (object::elf::EM_X86_64, true) => Arch::X86_64,
            (object::elf::EM_AARCH64, true) => Arch::Aarch64,
            _ => Arch::Other,
        };
        let tables = unwind_sections::read(&file, search)?;
        let loaded = [&tables.eh_frame, &tables.eh_frame_hdr].into_iter().flatten().map(|table| &table.bytes);
        let go = go::GoTable::load(elf).transpose()?;
        go::warn_of_unknown_version(&file);
        let greenlet = greenlet::Greenlet::find(&file);
        let go_bytes = go.iter().map(go::GoTable::bytes_in_memory);
        let table_bytes = loaded.chain(&tables.debug_frame).map(Bytes::len).chain(go_bytes).sum();
        elf.contents.check_unchanged()?;
        Ok(Self {
            id: BinaryId(NEXT_ID.fetch_add(1, Ordering::Relaxed)),
            arch,
            entry: elf.entry,
            build_id: elf.build_id.clone(),
            cfi: cfi::Cfi::new(tables, elf.author),
            go,
            greenlet,
            tables: Allowance::take(elf.author, table_bytes)?,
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

    /// Fills `buffer` from segments that the process cannot write to. False if the bytes are not all in one.
    pub fn read_only(&self, address: LinkAddress, buffer: &mut [u8], waiting: Waiting) -> Result<bool, WouldWait> {
        let mut done = 0;
        while done < buffer.len() {
            let next = LinkAddress(address.0.saturating_add(done as u64));
            let Some((start, page)) = self.read_only_page(next, waiting)? else { return Ok(false) };
            let rest = &page[(next.0 - start.0) as usize..];
            let count = rest.len().min(buffer.len() - done);
            buffer[done..][..count].copy_from_slice(&rest[..count]);
            done += count;
        }
        Ok(true)
    }

    /// The 4 KiB page around an address, cut to its read-only segment, and the address of its first byte.
    pub fn read_only_page(
        &self,
        address: LinkAddress,
        waiting: Waiting,
    ) -> Result<Option<(LinkAddress, Bytes)>, WouldWait> {
        self.pages.around(&self.file.elf, address, waiting)
    }

    fn bytes_in_memory(&self) -> usize {
        self.tables.bytes + self.file.elf.bytes_in_memory() + self.pages.bytes_in_memory()
    }
}
