//! Runs a program under each profiler, from its start to a written profile with function names.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use stackslice_tests::profiler::append_command;
use stackslice_tests::stats::Stats;
use tempfile::TempDir;
use xshell::Shell;

use super::meter::{Usage, measure};
use crate::setup;

#[derive(Clone, Copy)]
pub enum Profiler<'a> {
    /// The program by itself.
    None,
    /// With these further options.
    Stackslice(&'a [&'a str]),
    Samply,
    /// Copying this many bytes of stack.
    Perf(u32),
}

/// As costs are compared: the other two give names and no lines.
pub const STACKSLICE: Profiler = Profiler::Stackslice(&["--symbols", "names"]);
pub const PERF: Profiler = Profiler::Perf(8192);

pub struct Profilers {
    pub stackslice: PathBuf,
    /// `None` if it cannot sample on this machine.
    samply: Option<PathBuf>,
    scratch: PathBuf,
}

pub struct Run {
    pub usage: Usage,
    /// Only stackslice has these.
    pub stats: Option<Stats>,
    /// Holds what the profiler wrote.
    pub folder: TempDir,
}

impl Profilers {
    /// If samply is missing or declines to sample, prints why and goes on without it.
    pub fn find(sh: &Shell, stackslice: PathBuf, scratch: &Path) -> Result<Self> {
        let mut profilers = Self { stackslice, samply: None, scratch: scratch.into() };
        let trial = setup::SAMPLY.command(sh).and_then(|samply| {
            profilers.samply = Some(samply);
            profilers.run(Profiler::Samply, 99, Command::new("true"))
        });
        if let Err(error) = trial {
            profilers.samply = None;
            println!("samply was not measured:\n\n```\n{error:#}\n```\n");
        }
        Ok(profilers)
    }

    pub fn has(&self, profiler: Profiler<'_>) -> bool {
        !matches!(profiler, Profiler::Samply) || self.samply.is_some()
    }

    pub fn run(&self, profiler: Profiler<'_>, rate: u32, mut program: Command) -> Result<Run> {
        let folder = tempfile::tempdir_in(&self.scratch)?;
        let (rate, file) = (rate.to_string(), |name| folder.path().join(name));
        let mut command;
        match profiler {
            Profiler::None => {
                let usage = measure(&mut program)?;
                let usage = Usage { own_cpu: 0.0, launched_cpu: usage.own_cpu + usage.launched_cpu, ..usage };
                return Ok(Run { usage, stats: None, folder });
            }
            Profiler::Stackslice(options) => {
                command = Command::new(&self.stackslice);
                command.args(["record", "-F", &rate]).args(options).arg("--stats").arg(file("stats.json"));
                command.arg("-o").arg(file("profile.pb.gz"));
            }
            Profiler::Samply => {
                command = Command::new(self.samply.as_deref().unwrap_or("samply".as_ref()));
                command.args(["record", "-s", "-r", &rate, "--unstable-presymbolicate", "-o"]).arg(file("samply.json"));
            }
            Profiler::Perf(bytes) => {
                command = Command::new("perf");
                command.args(["record", "-N", "-e", "cpu-clock", "-F", &rate, "-m", "16M", "--call-graph"]);
                command.arg(format!("dwarf,{bytes}")).arg("-o").arg(file("perf.data"));
            }
        }
        append_command(command.arg("--"), &program);
        let mut usage = measure(command.env_remove("DEBUGINFOD_URLS").env_remove("SUDO_UID").env_remove("SUDO_GID"))?;
        if let Profiler::Perf(_) = profiler {
            let script = perf_script(folder.path())?;
            usage.wall += script.wall;
            usage.own_cpu += script.own_cpu + script.launched_cpu;
            usage.peak_memory = usage.peak_memory.max(script.peak_memory);
        }
        let stats = matches!(profiler, Profiler::Stackslice(_)).then(|| Stats::parse(&fs::read(file("stats.json"))?));
        Ok(Run { usage, stats: stats.transpose()?, folder })
    }
}

/// Unwinds `perf.data` into `perf.txt`.
fn perf_script(folder: &Path) -> Result<Usage> {
    let script = "exec perf script -i perf.data -F comm,ip,sym --no-inline --max-stack 4096 >perf.txt";
    measure(Command::new("sh").args(["-c", script]).current_dir(folder).env_remove("DEBUGINFOD_URLS"))
}
