//! Real programs, as their makers built them, get whole stacks and lose no sample at 999 Hz.

use std::time::Duration;

use anyhow::{Result, ensure};
use stackslice_tests::chain::is_in_exec_or_exit;
use stackslice_tests::harness::Need::{Privileges, Tool};
use stackslice_tests::harness::Test;
use stackslice_tests::odds;
use stackslice_tests::process::{Process, wait_until};
use stackslice_tests::profile::{Sample, describe};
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
    let is_whole =
        |sample: &Sample| sample.end() == "complete" || (workload.may_guess && sample.end() == "complete-guessed");
    let (_, rest) = recording.profile.partition(is_whole);
    let (stackless, cut) = rest.partition(is_in_exec_or_exit);
    // A build spends a few thousandths of its time in starting and ending its many processes.
    for (these, share) in [(stackless, 0.004), (cut, 0.0005)] {
        ensure!(odds::at_most(share, these.total(), stats.samples), "{}{}", stats.json, describe(&these.samples));
    }
    Ok(())
}
