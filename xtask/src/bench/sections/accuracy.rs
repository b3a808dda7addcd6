//! How many of each profiler's stacks are right on the hard cases, and how many are whole on real programs.

use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use stackslice_tests::machine::Arch;
use stackslice_tests::{cases, programs, workloads};

use crate::bench::jobs::Job;
use crate::bench::profilers::{PERF, Profiler};
use crate::bench::report::{Report, Table};
use crate::bench::{Bench, readers};

const RATE: u32 = 999;
const PROFILERS: [&str; 4] = ["stackslice", "samply", "perf, 8 KiB", "perf, 64 KiB"];

pub fn run(bench: &Bench<'_>, _: &mut Report) -> Result<()> {
    let table = Table::new(&[&["Exactly the right chain"], &PROFILERS[..]].concat());
    let cpu_time = Duration::from_millis(if bench.options.quick { 300 } else { 1000 });
    for case in cases::ALL.iter().filter(|case| case.is_whole() && bench.options.wants(case.name)) {
        if programs::named(case.program).arch.is_none_or(|arch| arch == Arch::HOST) {
            let cells = shares(bench, RATE, case.options, || case.command(cpu_time), |names| case.judge(names));
            table.row(&case.name.replace('_', " "), cells.context(case.name)?);
        }
    }
    drop(table);

    let table = Table::new(&[&["Back to the start of the thread"], &PROFILERS[..]].concat());
    let jobs = workloads::ALL.iter().map(|workload| (Job::Real(workload), RATE)).chain([(Job::ShortProcesses, 99)]);
    for (job, rate) in jobs.filter(|(job, _)| bench.options.wants(&job.name())) {
        let cells = shares(bench, rate, &[], || job.command(bench, bench.options.lengths()[0]), starts_a_thread);
        table.row(&format!("{}, {rate} Hz", job.name()), cells.with_context(|| job.name())?);
    }
    Ok(())
}

/// For each of [`PROFILERS`], the share of its samples that are `good`, and how many it has.
fn shares(
    bench: &Bench<'_>,
    rate: u32,
    options: &[&str],
    program: impl Fn() -> Result<Command>,
    good: impl Fn(&[String]) -> bool,
) -> Result<Vec<String>> {
    let share = |profiler| {
        if !bench.profilers.has(profiler) {
            return Ok("n/a".to_owned());
        }
        let run = bench.profilers.run(profiler, rate, program()?)?;
        let chains = readers::chains(profiler, run.folder.path())?;
        let right: u64 = chains.iter().filter(|(names, _)| good(names)).map(|(_, count)| count).sum();
        Ok(match chains.values().sum::<u64>() {
            0 => "no samples".to_owned(),
            all => format!("{:.1}% of {all}", 100.0 * right as f64 / all as f64),
        })
    };
    [Profiler::Stackslice(options), Profiler::Samply, PERF, Profiler::Perf(65528)].into_iter().map(share).collect()
}

/// Goes by names alone, so that no profiler is taken at its word. The root may be nameless in a stripped program.
fn starts_a_thread(names: &[String]) -> bool {
    const C: [&str; 5] = ["_start", "_dl_start", "_dl_init", "__libc_start_main", "start_thread"];
    const GO: [&str; 5] = ["goexit", "main", "mstart", "rt0_go", "mcall"];
    names.iter().take(2).any(|name| match name.strip_prefix("runtime.") {
        Some(name) => GO.iter().any(|root| name.starts_with(root)),
        None => C.iter().any(|root| name.starts_with(root)) || name.trim_end_matches('3').ends_with("clone"),
    })
}
