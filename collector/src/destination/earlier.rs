//! Keeps the last result under a default name as `NAME.old`. An empty result never costs one that has samples.

use std::ffi::{OsStr, OsString};
use std::fs::{File, Metadata};
use std::io;

use rustix::fs::{AtFlags, Mode, OFlags};
use rustix::io::Errno;

use super::draft::Draft;
use super::walk::Entry;

pub const OLD: &str = ".old";
/// Where `NAME.old` waits until the new result is known to have samples.
const OLDER: &str = ".older";

/// Tells whether a file is a result without samples.
pub type IsEmpty = fn(File) -> bool;

/// A new result has its name, and the earlier ones have each moved up by one.
pub struct Rotation {
    entry: Entry,
    has_older: bool,
}

impl Rotation {
    /// Publishes the draft. `None` if there was no result with samples to keep.
    pub fn begin(entry: Entry, draft: &mut Draft, is_empty: IsEmpty) -> io::Result<Option<Self>> {
        let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let last = || rustix::fs::openat(&entry.folder, &entry.name, flags, Mode::empty()).map(File::from);
        if !entry.existing.as_ref().is_some_and(Metadata::is_file) || last().is_ok_and(is_empty) {
            draft.publish(&entry.name)?;
            return Ok(None);
        }
        let mut rotation = Self { entry, has_older: false };
        rotation.has_older = rotation.rename(OLD, OLDER)?;
        rotation.rename("", OLD)?;
        draft.publish(&rotation.entry.name)?;
        Ok(Some(rotation))
    }

    /// Deletes the oldest result, or the new one if that is empty. Returns whether the new one stays.
    pub fn end(self, has_samples: bool) -> io::Result<bool> {
        if self.has_older && !has_samples {
            self.rename(OLD, "")?;
            self.rename(OLDER, OLD)?;
            return Ok(false);
        }
        if self.has_older {
            // The result is in place, whether or not this works.
            let _ = rustix::fs::unlinkat(&self.entry.folder, with_ending(&self.entry.name, OLDER), AtFlags::empty());
        }
        Ok(true)
    }

    /// Returns whether there was such a file.
    fn rename(&self, from: &str, to: &str) -> io::Result<bool> {
        let Entry { folder, name, .. } = &self.entry;
        match rustix::fs::renameat(folder, with_ending(name, from), folder, with_ending(name, to)) {
            Err(Errno::NOENT) => Ok(false),
            renamed => Ok(renamed.map(|()| true)?),
        }
    }
}

pub fn with_ending(name: &OsStr, ending: &str) -> OsString {
    [name, ending.as_ref()].join(OsStr::new(""))
}
