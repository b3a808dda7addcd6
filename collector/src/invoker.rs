//! The user who ran us through `sudo`. The output is theirs, and a launched command runs as them.

use std::ffi::CString;

use nix::unistd::{Gid, Uid, User};

pub struct Invoker {
    pub uid: Uid,
    pub gid: Gid,
}

impl Invoker {
    pub fn through_sudo() -> Option<Self> {
        let id = |name| std::env::var(name).ok()?.parse::<u32>().ok();
        let invoker = Self { uid: id("SUDO_UID")?.into(), gid: id("SUDO_GID")?.into() };
        (Uid::effective().is_root() && !invoker.uid.is_root()).then_some(invoker)
    }

    pub fn account(&self) -> Option<User> {
        User::from_uid(self.uid).ok()?
    }

    pub fn groups(&self) -> Vec<Gid> {
        let listed = |user: User| nix::unistd::getgrouplist(&CString::new(user.name).ok()?, self.gid).ok();
        self.account().and_then(listed).unwrap_or_else(|| vec![self.gid])
    }
}
