//! Reads finished profiles, ours or others', and merges them.

mod folded;
mod merge;
mod pprof;
mod symbolize;
#[cfg(test)]
mod tests;

use std::io;

pub use merge::Merger;
pub use symbolize::{locate_program, symbolize};

use crate::profile::Profile;
use crate::source::Input;

/// The most frames, samples, names and so on that one profile may have together: a few GiB in memory.
const MAX_ENTRIES: usize = 1 << 26;
/// The longest line of folded stacks, or entry of a pprof file.
const MAX_ENTRY_BYTES: u64 = 64 << 20;
/// After gzip is undone.
const MAX_BYTES: u64 = 16 << 30;
/// The most that a profile's names may take together.
const MAX_TEXT_BYTES: usize = 1 << 30;
const MAX_SAMPLE_TYPES: usize = 256;

#[derive(Debug, thiserror::Error)]
pub enum ImportError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("it is not a capture, perf.data, pprof or folded stacks")]
    Unknown,
    #[error("it is text in UTF-16; save it as UTF-8")]
    Utf16,
    #[error("it holds no stacks")]
    NoStacks,
    #[error("line {number} does not end in a space and a whole number, as folded stacks do: `{text}`")]
    Line { number: u64, text: String },
    #[error("it is a damaged pprof file: {0}")]
    Pprof(&'static str),
    #[error("it has negative values, as a difference of two profiles does; pass the two themselves")]
    Negative,
    #[error("it is past the limit on {0}")]
    TooLarge(&'static str),
    #[error("it measures {new}, and the inputs before it {old}; report them apart")]
    Unrelated { old: String, new: String },
}

/// Knows pprof from folded stacks by content.
pub fn read(input: Input) -> Result<Profile, ImportError> {
    match input.head() {
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => Err(ImportError::Utf16),
        // A pprof file's field tags and small numbers are control characters.
        head if head.iter().any(|byte| matches!(byte, 0..=8 | 0x0e..=0x19)) => pprof::read(input),
        _ => folded::read(input),
    }
}

fn check_size(entries: usize, text_bytes: usize, bytes: u64) -> Result<(), ImportError> {
    match () {
        () if entries > MAX_ENTRIES => Err(ImportError::TooLarge("frames and samples")),
        () if text_bytes > MAX_TEXT_BYTES => Err(ImportError::TooLarge("the size of names")),
        () if bytes > MAX_BYTES => Err(ImportError::TooLarge("the size of a profile")),
        () => Ok(()),
    }
}

fn is_truncation_mark(name: &str) -> bool {
    name.starts_with("[truncated: ")
}
