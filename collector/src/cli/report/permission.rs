//! Opens a file only if certain users could, going by the owners and modes along its path.

use std::ffi::CString;
use std::fs::{File, Metadata};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::unistd;
use rustix::fs::{CWD, Mode, OFlags};

const READ: u32 = 4;
const SEARCH: u32 = 1;

pub struct User {
    /// `None` for one who owns nothing, and so can read only what everyone can.
    uid: Option<u32>,
    groups: Vec<u32>,
}

impl User {
    pub const ANYONE: Self = Self { uid: None, groups: Vec::new() };

    pub fn new(uid: u32) -> Self {
        let groups = || {
            let account = unistd::User::from_uid(uid.into()).ok()??;
            unistd::getgrouplist(&CString::new(account.name).ok()?, account.gid).ok()
        };
        Self { uid: Some(uid), groups: groups().into_iter().flatten().map(u32::from).collect() }
    }

    fn may(&self, wanted: u32, path: &Path, metadata: &Metadata) -> bool {
        let [owner, group, others] = [6, 3, 0].map(|shift| metadata.mode() >> shift & wanted != 0);
        // With an access control list, the group's bits are only the most that any of its entries may grant.
        let has_list = || rustix::fs::getxattr(path, "system.posix_acl_access", &mut [0u8; 0][..]).is_ok();
        match self.uid {
            Some(0) => true,
            Some(uid) if uid == metadata.uid() => owner,
            _ if self.groups.contains(&metadata.gid()) => group && (others || !has_list()),
            _ => others,
        }
    }
}

/// Opens a regular file that all of `users` could read. `path` is absolute, and no link is followed.
pub fn open_as(users: &[&User], path: &Path) -> Option<File> {
    let flags = OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let mut walked = PathBuf::new();
    let mut folder = None::<File>;
    for name in path.parent()? {
        let start = folder.as_ref().map_or(CWD, AsFd::as_fd);
        let next = rustix::fs::openat(start, name, flags | OFlags::PATH | OFlags::DIRECTORY, Mode::empty());
        walked.push(name);
        let metadata = folder.insert(next.ok()?.into()).metadata().ok()?;
        if !users.iter().all(|user| user.may(SEARCH, &walked, &metadata)) {
            return None;
        }
    }
    let flags = flags | OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY;
    let file = File::from(rustix::fs::openat(folder?, path.file_name()?, flags, Mode::empty()).ok()?);
    let metadata = file.metadata().ok().filter(Metadata::is_file)?;
    users.iter().all(|user| user.may(READ, path, &metadata)).then_some(file)
}
