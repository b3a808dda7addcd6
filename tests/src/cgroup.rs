//! A tree of cgroups that a test makes, and that goes away with it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};

use crate::process::{shell, wait_until};
use crate::{machine, profiler};

pub struct Cgroup(pub PathBuf);

impl Cgroup {
    /// In the v2 hierarchy.
    pub fn new() -> Result<Self> {
        Self::under(&machine::cgroup_root().context("no cgroup v2")?)
    }

    pub fn under(parent: &Path) -> Result<Self> {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        let path = parent.join(format!("stackslice-{}-{}", std::process::id(), NEXT.fetch_add(1, Ordering::Relaxed)));
        fs::create_dir(&path).with_context(|| format!("cannot create {}", path.display()))?;
        Ok(Self(path))
    }

    /// Of all that has run in it.
    pub fn cpu_time(&self) -> Result<Duration> {
        let usage = fs::read_to_string(self.0.join("cpu.stat"))?;
        Ok(Duration::from_micros(usage.split_whitespace().nth(1).context("no usage_usec")?.parse()?))
    }

    /// Makes `path` below this cgroup, and a command that runs `program` in it.
    pub fn command(&self, path: &str, program: &Command) -> Result<Command> {
        let inner = self.0.join(path);
        fs::create_dir_all(&inner)?;
        let mut command = shell(r#"echo $$ > "$1/cgroup.procs"; shift; exec "$@""#, &[&inner]);
        profiler::append_command(&mut command, program);
        Ok(command)
    }
}

fn remove(cgroup: &Path) -> std::io::Result<()> {
    for entry in fs::read_dir(cgroup)?.flatten().filter(|entry| entry.path().is_dir()) {
        remove(&entry.path())?;
    }
    fs::remove_dir(cgroup)
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let _ = fs::write(self.0.join("cgroup.kill"), "1");
        let _ = wait_until("the cgroup to empty", || Ok(remove(&self.0).ok()));
    }
}
