//! The machine that the tests run on: the host, or an emulated guest without compilers.

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Arch {
    X86_64,
    Aarch64,
}

impl Arch {
    pub const HOST: Self = if cfg!(target_arch = "aarch64") { Self::Aarch64 } else { Self::X86_64 };

    pub fn name(self) -> &'static str {
        match self {
            Self::X86_64 => "x86_64",
            Self::Aarch64 => "aarch64",
        }
    }
}

/// Says whether the second CPU is online.
pub const SPARE_CPU: &str = "/sys/devices/system/cpu/cpu1/online";

/// Whether this is a throwaway kernel, whose settings and other processes are ours.
pub fn in_guest() -> bool {
    env::var_os("STACKSLICE_GUEST").is_some_and(|value| value == "1")
}

/// Whether this is a guest of another architecture than its host's.
pub fn is_foreign() -> bool {
    env::var_os("STACKSLICE_FOREIGN").is_some_and(|value| value == "1")
}

/// Whether the tests of the full tier run too. Guests belong to it.
pub fn is_full_tier() -> bool {
    in_guest() || env::var_os("STACKSLICE_FULL_TIER").is_some_and(|value| value == "1")
}

/// The sampling rate in Hz.
pub fn rate() -> u32 {
    999
}

/// How much CPU time a small program takes: enough for hundreds of samples at [`rate`].
pub fn run_time() -> Duration {
    Duration::from_millis(400)
}

/// The fewest samples that this much CPU time yields, however the scheduler slices it.
pub fn least_samples(cpu_time: Duration, rate: u32) -> u64 {
    (cpu_time.as_secs_f64() * f64::from(rate) * 0.7) as u64
}

/// Cargo's folder for this build, such as `target/debug`.
pub fn build_dir() -> PathBuf {
    let mut dir = env::current_exe().expect("/proc is mounted");
    dir.pop();
    if dir.ends_with("deps") {
        dir.pop();
    }
    dir
}

/// Where a program on `PATH` is.
pub fn find_tool(name: &str) -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH")?).map(|dir| dir.join(name)).find(|path| path.is_file())
}

/// Whether we are root with `CAP_SYS_ADMIN`, which covers sampling, namespaces and mounts.
pub fn is_privileged() -> bool {
    const CAP_SYS_ADMIN: u64 = 1 << 21;
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let effective = status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("CapEff:")?.trim(), 16).ok());
    effective.is_some_and(|capabilities| capabilities & CAP_SYS_ADMIN != 0)
}

/// Where the cgroup v2 hierarchy is mounted.
pub fn cgroup_root() -> Option<PathBuf> {
    fs::read_to_string("/proc/self/mounts").ok()?.lines().find_map(|line| {
        let fields: Vec<_> = line.split(' ').collect();
        (fields.get(2) == Some(&"cgroup2")).then(|| fields[1].into())
    })
}

/// A setting of a guest's kernel, under `/proc/sys` or `/sys`, that is put back when this is dropped.
pub struct Setting {
    path: PathBuf,
    before: Vec<u8>,
}

impl Setting {
    pub fn change(path: &str, value: &str) -> Result<Self> {
        ensure!(in_guest(), "only a guest's {path} may be changed");
        let before = fs::read(path).with_context(|| format!("cannot read {path}"))?;
        fs::write(path, value).with_context(|| format!("cannot set {path} to {value}"))?;
        Ok(Self { path: path.into(), before })
    }
}

impl Drop for Setting {
    fn drop(&mut self) {
        let _ = fs::write(&self.path, &self.before);
    }
}

/// A tool that `cargo xtask test` has unpacked, by its path below their folder.
pub fn unpacked_tool(path: &str) -> PathBuf {
    let usual = || env::home_dir().unwrap_or_default().join(".cache/stackslice/conda");
    env::var_os("STACKSLICE_TOOLS").map_or_else(usual, PathBuf::from).join(path)
}

/// Where the `pids` controller is mounted, if that is a v1 hierarchy.
pub fn cgroup_v1_root() -> Option<PathBuf> {
    Some(PathBuf::from("/sys/fs/cgroup/pids")).filter(|root| root.join("tasks").exists())
}
