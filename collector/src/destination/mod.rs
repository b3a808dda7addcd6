//! Where a result goes. An existing file is replaced only by a complete new one.

pub mod walk;

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tempfile::{NamedTempFile, TempPath};

use crate::invoker::Invoker;

#[derive(Debug, thiserror::Error)]
#[error("cannot write {}: {}; choose another path", .path.display(), reason(.path, .error))]
pub struct Unwritable {
    path: PathBuf,
    pub error: io::Error,
}

fn reason(path: &Path, error: &io::Error) -> String {
    match error.kind() {
        io::ErrorKind::NotFound if folder_of(path).is_dir() => "its folder takes no new files".into(),
        io::ErrorKind::NotFound => "its folder does not exist".into(),
        kind => kind.to_string(),
    }
}

#[derive(Clone)]
pub enum Destination {
    Stdout,
    /// A device or a pipe, which must not be replaced.
    Stream(PathBuf),
    File(PathBuf),
}

impl Destination {
    /// Fails now if writing would fail later.
    pub fn check(path: &Path) -> Result<Self> {
        if path == Path::new("-") {
            return Ok(Self::Stdout);
        }
        let checked = match fs::metadata(path) {
            Ok(existing) if existing.is_dir() => Err(io::ErrorKind::IsADirectory.into()),
            // `/dev/stdout` may stand for a file that others are writing to as well.
            Ok(_) if path == Path::new("/dev/stdout") => Ok(Self::Stdout),
            Ok(_) if path == Path::new("/dev/stderr") || path.starts_with("/dev/fd") => Ok(Self::Stream(path.into())),
            Ok(existing) if !existing.is_file() => Ok(Self::Stream(path.into())),
            // Through a symbolic link, it is the link's target that is replaced.
            Ok(_) if path.is_symlink() => fs::canonicalize(path).map(Self::File),
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
            Err(_) if path.as_os_str().as_encoded_bytes().ends_with(b"/") => Err(io::ErrorKind::IsADirectory.into()),
            _ => Ok(Self::File(path.into())),
        };
        let checked = checked.and_then(|destination| match &destination {
            Self::File(path) => draft(path).map(|_| destination),
            _ => Ok(destination),
        });
        Ok(checked.map_err(|error| Unwritable { path: path.into(), error })?)
    }

    pub fn path(&self) -> Option<&Path> {
        match self {
            Self::Stdout => None,
            Self::Stream(path) | Self::File(path) => Some(path),
        }
    }

    /// Whether writing one would spoil the other.
    pub fn collides_with(&self, other: &Self) -> bool {
        let place = |path: &Path| Some(folder_of(path).canonicalize().ok()?.join(path.file_name()?));
        match (self, other) {
            (Self::Stdout, Self::Stdout) => true,
            (Self::File(one), Self::File(other)) => place(one) == place(other),
            _ => false,
        }
    }

    pub fn write(&self, contents: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
        let written = match self {
            // A reader such as `head` may stop when it has seen enough.
            Self::Stdout => contents(&mut io::stdout().lock())
                .or_else(|error| if error.kind() == io::ErrorKind::BrokenPipe { Ok(()) } else { Err(error) }),
            Self::Stream(path) => File::options().append(true).open(path).and_then(|mut stream| contents(&mut stream)),
            Self::File(path) => draft(path).and_then(|mut draft| {
                contents(draft.as_file_mut())?;
                draft.persist(path)?;
                Ok(())
            }),
        };
        written.with_context(|| self.cannot_write())
    }

    pub fn cannot_write(&self) -> String {
        format!("cannot write {}", self.path().unwrap_or("standard output".as_ref()).display())
    }

    /// For a result that is written bit by bit, and that only its owner may read.
    pub fn open_private(&self) -> io::Result<(File, Unpublished)> {
        Ok(match self {
            Self::Stdout => (io::stdout().as_fd().try_clone_to_owned()?.into(), Unpublished(None)),
            Self::Stream(path) => (File::options().write(true).open(path)?, Unpublished(None)),
            Self::File(path) => {
                let (file, name) = draft_with_mode(path, 0o600)?.into_parts();
                (file, Unpublished(Some((name, path.clone()))))
            }
        })
    }
}

/// A file that is being written, and has not yet taken the place of the one at its path. Dropping it deletes it.
pub struct Unpublished(Option<(TempPath, PathBuf)>);

impl Unpublished {
    pub fn publish(self) -> io::Result<()> {
        self.0.map_or(Ok(()), |(name, path)| Ok(name.persist(path)?))
    }
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(".".as_ref())
}

/// A hidden file beside `path`, with the mode and the owner that `path` should have.
fn draft(path: &Path) -> io::Result<NamedTempFile> {
    draft_with_mode(path, fs::metadata(path).map_or(0o666, |existing| existing.permissions().mode() & 0o666))
}

fn draft_with_mode(path: &Path, mode: u32) -> io::Result<NamedTempFile> {
    let folder = folder_of(path);
    let draft =
        tempfile::Builder::new().prefix(".stackslice").permissions(Permissions::from_mode(mode)).tempfile_in(folder)?;
    if let Some(invoker) = Invoker::through_sudo() {
        // Some file systems have no owners to give.
        let _ = std::os::unix::fs::fchown(draft.as_file(), Some(invoker.uid.into()), Some(invoker.gid.into()));
    }
    Ok(draft)
}
