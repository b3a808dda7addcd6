//! Real programs, as their makers built them, get whole stacks and lose no sample at 999 Hz.

use std::time::Duration;

use anyhow::{Result, ensure};
use stackslice_tests::harness::Need::{Privileges, Tool};
use stackslice_tests::harness::Test;
use stackslice_tests::process::{Process, wait_until};
use stackslice_tests::profile::describe;
use stackslice_tests::profiler::{Recorder, Recording};
use stackslice_tests::workloads::{self, Workload};
use tempfile::TempDir;

const LEAST_SAMPLES: u64 = 600;

pub fn tests() -> Vec<Test> {
    let test = |workload: &'static Workload, how: &str, body: fn(&Workload) -> Result<()>| {
        let needs: Vec<_> = workload.tools.iter().map(|tool| Tool(tool)).chain([Privileges]).collect();
        Test::new(format!("workloads::{}_{how}", workload.name), &needs, move || body(workload))
    };
    let running = workloads::ALL.iter().filter(|workload| ["python3", "sqlite3"].contains(&workload.name));
    (workloads::ALL.iter().map(|workload| test(workload, "from_start_to_end", launched)))
        .chain(running.map(|workload| test(workload, "already_running", attached)))
        .collect()
}

fn launched(workload: &Workload) -> Result<()> {
    let scratch = TempDir::new()?;
    check(workload, &Recorder::new()?.launch(&workload.command(scratch.path(), 3)?)?)
}

fn attached(workload: &Workload) -> Result<()> {
    let scratch = TempDir::new()?;
    let process = Process::spawn(&mut workload.command(scratch.path(), 100)?)?;
    let work_for = |time: Duration| {
        let end = process.cpu_time()? + time;
        wait_until("the workload to use its time", || Ok((process.cpu_time()? >= end).then_some(())))
    };
    work_for(Duration::from_millis(100))?;
    check(workload, &Recorder::new()?.pid(process.pid()).during(|| work_for(Duration::from_secs(1)))?)
}

fn check(workload: &Workload, recording: &Recording) -> Result<()> {
    let stats = &recording.stats;
    ensure!(stats.total_lost() == 0 && stats.samples >= LEAST_SAMPLES, "{}", stats.json);
    let (_, cut) = (recording.profile)
        .partition(|sample| sample.end() == "complete" || (workload.may_guess && sample.end() == "complete-guessed"));
    ensure!(cut.total() * 200 <= stats.samples, "under 99.5% are whole: {}{}", stats.json, describe(&cut.samples));
    Ok(())
}
