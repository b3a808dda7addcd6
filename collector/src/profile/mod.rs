//! The one model that every export and view reads. Ids are indices into its tables.

mod anonymize;
mod frame_names;
mod select;
mod stack_tree;
mod validate;

use std::sync::Arc;
use std::time::Duration;

pub use frame_names::{FrameNames, NameId};
use smallvec::SmallVec;
pub use stack_tree::{StackId, StackTree};

use crate::address::FileOffset;
use crate::binary::Binary;

pub type MappingId = u32;
pub type FunctionId = u32;
pub type LocationId = u32;
pub type LabelSetId = u32;

#[derive(Clone, Debug, Default)]
pub struct Profile {
    /// `samples/count`, then one for each event.
    pub sample_types: Vec<ValueType>,
    /// The index of the sample type that views show unless told otherwise.
    pub default_sample_type: usize,
    pub period_type: ValueType,
    pub period: u64,
    /// Since the Unix epoch.
    pub start: Duration,
    pub duration: Duration,
    /// The main program's comes first.
    pub mappings: Vec<Mapping>,
    pub functions: Vec<Function>,
    pub locations: Vec<Location>,
    pub stacks: StackTree,
    pub label_sets: Vec<Vec<Label>>,
    pub samples: Vec<Sample>,
    /// When each sample was taken. Kept only for the formats that show time.
    pub timeline: Vec<Moment>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ValueType {
    pub name: String,
    pub unit: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Mapping {
    pub start: u64,
    pub limit: u64,
    pub file_offset: u64,
    pub path: Arc<str>,
    /// In hexadecimal; empty when there is none.
    pub build_id: String,
    pub has_functions: bool,
    /// Files, line numbers and inlined calls.
    pub has_lines: bool,
    /// Known for the main program, if its file was at hand.
    pub program: Option<ProgramLayout>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ProgramLayout {
    /// The link-time address of the mapping's start.
    pub link_start: u64,
    /// In bytes.
    pub address_size: u8,
}

impl ProgramLayout {
    /// A mapping may begin before its segment does, so this goes by an `offset` in it that is known to be code.
    pub fn new(binary: &Binary, mapped_from: FileOffset, offset: FileOffset) -> Option<Self> {
        Some(Self {
            link_start: binary.link_address(offset)?.0.wrapping_sub(offset.0.wrapping_sub(mapped_from.0)),
            address_size: if binary.file.elf.is_64 { 8 } else { 4 },
        })
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Function {
    pub name: Arc<str>,
    pub system_name: Arc<str>,
    pub file: Arc<str>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Location {
    pub kind: FrameKind,
    pub mapping: Option<MappingId>,
    /// A run-time address inside the mapping.
    pub address: u64,
    /// The innermost inlined call first. Empty when the address was not symbolised.
    pub lines: SmallVec<[Line; 2]>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum FrameKind {
    Native,
    Kernel,
    /// A function of a runtime's own language, interpreted or JIT-compiled.
    Interpreted,
    /// The root frame `[truncated: reason]` of an incomplete stack.
    Truncated,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Line {
    pub function: FunctionId,
    pub line: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Label {
    pub key: Arc<str>,
    pub value: LabelValue,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum LabelValue {
    Text(Arc<str>),
    Number(i64),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sample {
    pub stack: StackId,
    pub labels: LabelSetId,
    /// One for each sample type.
    pub values: SmallVec<[u64; 2]>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Moment {
    /// Nanoseconds since the profile's start.
    pub time: u64,
    /// An index into [`Profile::samples`].
    pub sample: u32,
    /// The sample type of its event, and what it added to that column.
    pub column: u32,
    pub value: u64,
}
