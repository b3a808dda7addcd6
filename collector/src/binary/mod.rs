//! Opens and caches files by identity: ELF segments, unwind tables and debug files.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::address::{FileOffset, LinkAddress};
use crate::event::{BuildId, MappedFile, Waiting, WouldWait};

/// Unique to one loaded [`Binary`], and never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct BinaryId(pub u64);

/// Where to look for debug files, beyond the usual places.
#[derive(Clone, Debug, Default)]
pub struct DebugSearch {
    pub directories: Vec<PathBuf>,
    pub debuginfod_urls: Vec<String>,
}

/// Why a mapped file cannot be used.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Unusable {
    #[error("no file backs this memory")]
    Anonymous,
}

/// The files in use, shared by all threads.
pub struct Files {}

impl Files {
    pub fn new(_search: DebugSearch) -> Self {
        Self {}
    }

    /// The binary behind a mapping, with its unwind tables in memory.
    pub fn binary(&self, _file: &MappedFile, _waiting: Waiting) -> Result<Result<Arc<Binary>, Unusable>, WouldWait> {
        Ok(Err(Unusable::Anonymous))
    }
}

pub struct Binary {
    pub id: BinaryId,
    pub build_id: Option<BuildId>,
    path: PathBuf,
}

impl Binary {
    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn link_address(&self, _offset: FileOffset) -> Option<LinkAddress> {
        None
    }
}
