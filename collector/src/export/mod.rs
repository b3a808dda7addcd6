//! Writes a profile, one file for each format.

use std::io::{self, Write};
use std::path::Path;

use crate::profile::Profile;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Pprof,
    Folded,
    Table,
}

impl Format {
    /// The format that a file's name asks for.
    pub fn of_path(_path: &Path) -> Option<Self> {
        None
    }

    pub fn write(self, _profile: &Profile, _out: &mut dyn Write) -> io::Result<()> {
        Ok(())
    }
}
