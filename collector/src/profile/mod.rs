//! The one model that every export and view reads. Ids are indices into its tables.

mod accounts;
mod frame_names;
mod placement;
mod select;
mod stack_tree;
mod validate;

use std::sync::Arc;
use std::time::Duration;

pub use accounts::{Accounts, BUSY_THREAD, Blame};
pub use frame_names::{FrameNames, NameId, place};
pub use placement::PAGE;
use smallvec::SmallVec;
pub use stack_tree::{StackId, StackTree, Translation};

use crate::address::FileOffset;
use crate::binary::Binary;
use crate::source::ProcessUsers;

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
    /// Of the whole recording, also after samples have been filtered out.
    pub accounts: Accounts,
}

#[derive(Debug, thiserror::Error)]
#[error("there is no column `{wanted}`; choose among {}", .known.join(", "))]
pub struct UnknownColumn {
    wanted: String,
    known: Vec<String>,
}

impl Profile {
    /// Chooses the column that views show. An event's name will do, and `cycles` also means `cycles:u`.
    pub fn show_column(&mut self, wanted: &str) -> Result<(), UnknownColumn> {
        let names = || self.sample_types.iter().map(|kind| &*kind.name);
        let is_meant = |name: &str| name.split(':').next() == Some(wanted) || (wanted, name) == ("cpu-clock", "cpu");
        self.default_sample_type = (names().position(|name| name == wanted).or_else(|| names().position(is_meant)))
            .ok_or_else(|| UnknownColumn { wanted: wanted.into(), known: names().map(Into::into).collect() })?;
        Ok(())
    }

    /// Adds the label `uid` to the samples of the processes that `users` lists, and `process_start` where scripts
    /// may have been loaded before the recording began.
    pub fn label_users(&mut self, users: &ProcessUsers) {
        let [uid_key, start_key] = ["uid", "process_start"].map(Arc::<str>::from);
        let has_scripts = self.locations.iter().any(|location| location.kind == FrameKind::Interpreted);
        for labels in &mut self.label_sets {
            let pid = number_label(labels, "pid").and_then(|pid| pid.try_into().ok());
            if let Some(&uid) = pid.and_then(|pid| users.uids.get(&pid)) {
                labels.push(Label { key: uid_key.clone(), value: LabelValue::Number(uid.into()) });
            }
            if let Some(&start) = pid.and_then(|pid| users.starts.get(&pid))
                && has_scripts
                && Duration::from_millis(start) < self.start
            {
                labels.push(Label { key: start_key.clone(), value: LabelValue::Number(start.cast_signed()) });
            }
        }
    }

    /// Whether it has samples, but does not know when they were taken.
    pub fn lacks_times(&self) -> bool {
        self.timeline.is_empty() && !self.samples.is_empty()
    }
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

impl Mapping {
    /// The place in its file of one of its addresses.
    pub fn offset_of(&self, address: u64) -> FileOffset {
        FileOffset(address.wrapping_sub(self.start).wrapping_add(self.file_offset))
    }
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
    /// Where its definition begins. Zero when unknown.
    pub start_line: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Location {
    pub kind: FrameKind,
    pub mapping: Option<MappingId>,
    /// Inside the mapping, which has been [moved](Profile::move_addresses) from its place at run time.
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

impl FrameKind {
    /// What a mapping's path tells of its frames. That is all that pprof keeps of their kind.
    pub fn of_mapping(path: &str) -> Self {
        match path {
            "[python]" | "[jit]" => Self::Interpreted,
            _ if path.starts_with("[kernel") => Self::Kernel,
            _ => Self::Native,
        }
    }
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

/// An empty one counts as missing.
pub fn text_label<'a>(labels: &'a [Label], key: &str) -> Option<&'a str> {
    labels.iter().find_map(|label| match &label.value {
        LabelValue::Text(text) if &*label.key == key && !text.is_empty() => Some(&**text),
        _ => None,
    })
}

pub fn number_label(labels: &[Label], key: &str) -> Option<i64> {
    labels.iter().find_map(|label| match label.value {
        LabelValue::Number(number) if &*label.key == key => Some(number),
        _ => None,
    })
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
