//! Writes a profile, one file for each format.

mod calls;
mod firefox;
pub mod flame;
mod folded;
mod gmon;
mod numbering;
pub mod otlp;
pub mod pprof;
mod table;
#[cfg(test)]
mod tests;

use std::io::{self, BufWriter, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::profile::Profile;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    /// Gzipped protobuf, for `go tool pprof` and profile servers
    Pprof,
    /// One line for each stack, for flame graph tools
    Folded,
    /// Self and total time of each function
    Table,
    /// A flame graph, for a browser
    Svg,
    /// Each thread's samples over time, for the Firefox Profiler
    Firefox,
    /// The main program's histogram, for `gprof -p`
    Gmon,
}

const ENDINGS: &[(&str, Format)] = &[
    (".pb.gz", Format::Pprof),
    (".pprof", Format::Pprof),
    (".prof", Format::Pprof),
    (".folded", Format::Folded),
    (".txt", Format::Table),
    (".svg", Format::Svg),
    (".json.gz", Format::Firefox),
    ("gmon.out", Format::Gmon),
];

impl Format {
    /// The format that a file's name asks for.
    pub fn of_path(path: &Path) -> Option<Self> {
        let name = path.file_name()?.as_bytes().to_ascii_lowercase();
        let (_, format) = ENDINGS.iter().find(|(ending, _)| name.ends_with(ending.as_bytes()))?;
        Some(*format)
    }

    /// Whether it needs [`Profile::timeline`].
    pub fn shows_time(self) -> bool {
        self == Self::Firefox
    }

    /// Writes and flushes the profile. `out` needs no buffer of its own.
    pub fn write(self, profile: &Profile, out: &mut dyn Write) -> io::Result<()> {
        buffered(&[profile], out, |out| match self {
            Self::Pprof => pprof::write(profile, out),
            Self::Folded => folded::write(profile, out),
            Self::Table => table::write(profile, out),
            Self::Gmon => gmon::write(profile, out),
            Self::Svg => flame::write(profile, out),
            Self::Firefox => firefox::write(profile, out),
        })
    }
}

/// Checks the profiles, so that `write` can index their tables freely, and flushes what it wrote.
fn buffered(
    profiles: &[&Profile],
    out: &mut dyn Write,
    write: impl FnOnce(&mut BufWriter<&mut dyn Write>) -> io::Result<()>,
) -> io::Result<()> {
    for profile in profiles {
        profile.validate().map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))?;
    }
    let mut out = BufWriter::with_capacity(64 << 10, out);
    write(&mut out)?;
    out.flush()
}
