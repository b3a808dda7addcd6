//! The limit on open files.

use rustix::process::{Resource, Rlimit};

/// Every mapped file is held open. Returns the limit as it was; raising it may be refused.
pub fn raise_limit() -> Rlimit {
    let limit = rustix::process::getrlimit(Resource::Nofile);
    let _ = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
    limit
}
