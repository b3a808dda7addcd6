//! File and offset to functions, lines and inlined calls; kernel symbols.

use std::sync::Arc;

use crate::address::{FileOffset, RunAddress};
use crate::binary::{Binary, Files};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub enum SymbolLevel {
    /// Addresses only
    None,
    /// Function names
    Names,
    /// Functions, files, lines and inlined calls
    #[default]
    Lines,
}

/// One function at an address.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SourceFrame {
    /// Demangled; `file+0xOFFSET` of the function's start when it has no name.
    pub name: Arc<str>,
    /// As the linker knows it.
    pub system_name: Arc<str>,
    /// Empty when unknown.
    pub file: Arc<str>,
    /// Zero when unknown.
    pub line: u32,
}

#[derive(Clone, Debug, Default)]
pub struct Resolved {
    /// The innermost inlined call first, the real function last. Empty when nothing is known.
    pub frames: Vec<SourceFrame>,
    /// Whether the real function has a name of its own.
    pub named: bool,
}

/// The answers for one file.
#[derive(Debug, Default)]
pub struct FileSymbols {
    /// One for each address asked for, in the same order.
    pub resolved: Vec<Resolved>,
    pub has_lines: bool,
    /// Why names are missing and what to install or pass, as one clause for the summary.
    pub advice: Option<String>,
}

pub struct Symbolizer {}

impl Symbolizer {
    pub fn new(_files: Arc<Files>, _level: SymbolLevel) -> Self {
        Self {}
    }

    /// Looks up sorted, distinct offsets.
    pub fn user(&mut self, _binary: &Binary, offsets: &[FileOffset]) -> FileSymbols {
        FileSymbols { resolved: vec![Resolved::default(); offsets.len()], ..FileSymbols::default() }
    }

    /// Looks up sorted, distinct addresses of the running kernel.
    pub fn kernel(&mut self, addresses: &[RunAddress]) -> FileSymbols {
        FileSymbols { resolved: vec![Resolved::default(); addresses.len()], ..FileSymbols::default() }
    }
}
