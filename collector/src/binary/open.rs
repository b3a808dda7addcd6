//! Opens paths that a profiled process may have chosen.

use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;

use rustix::fs::{Mode, OFlags, ResolveFlags};

use super::Unusable;
use super::watchdog::blocking;
use crate::event::{FileStamp, OpenFailure, OpenFile};

/// Opens a regular file. Under a `root`, neither `..` nor a symbolic link leads out of it.
pub fn regular_file(root: Option<&Arc<OwnedFd>>, path: &Path) -> Result<Arc<OpenFile>, Unusable> {
    blocking(|| {
        // Opening a device or a FIFO for reading can block or have effects, so first look without opening.
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        let confined = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
        let handle = match root {
            Some(root) => rustix::fs::openat2(root, path, flags, Mode::empty(), confined),
            None => rustix::fs::open(path, flags, Mode::empty()),
        };
        let handle = File::from(handle.map_err(std::io::Error::from)?);
        let metadata = handle.metadata()?;
        if !metadata.is_file() {
            return Err(OpenFailure::NotRegular.into());
        }
        let file = File::open(format!("/proc/self/fd/{}", handle.as_raw_fd()))?;
        Ok(Arc::new(OpenFile { file, stamp: FileStamp::from(&metadata), root: root.cloned() }))
    })
}
