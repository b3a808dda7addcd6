//! Shares out the descriptors that the target's files and threads make us hold.
//!
//! The kernel gives out the lowest free descriptor, so a new one tells how many are in use.

use std::os::fd::RawFd;

use rustix::process::Resource;

/// What is left free for results, sockets and debug files.
const SPARE: u64 = 256;

/// How many descriptors may be in use for the target's sake.
pub fn usable() -> u64 {
    let limit = rustix::process::getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    limit - SPARE.min(limit / 4)
}

pub fn leaves_too_few(new: RawFd) -> bool {
    new as u64 >= usable()
}
