//! What each profiler costs on the same work: its own CPU time, the time that it adds to the program, and memory.

use anyhow::Result;
use stackslice_tests::stats::Stats;

use crate::bench::figures::{Figures, geometric_mean, times, worst};
use crate::bench::jobs::{Job, Runs};
use crate::bench::profilers::{PERF, Profiler, STACKSLICE};
use crate::bench::report::{Report, Table};
use crate::bench::{Bench, RATE};

/// With the C library's frames and the red zone, this many make a stack of just under 8 KiB.
const FRAMES_IN_8_KIB: u32 = 28;

struct Comparison {
    job: Job,
    name: String,
    alone: Runs,
    ours: Runs,
    samply: Runs,
    perf: Runs,
}

pub fn real_programs(bench: &Bench<'_>, report: &mut Report) -> Result<()> {
    let lengths = bench.options.lengths().iter();
    let all = compare(bench, lengths.flat_map(|&seconds| Job::real().map(move |job| (job, seconds))))?;
    let ratios = |ratio: fn(&Comparison) -> Option<f64>| all.iter().map(ratio).collect::<Vec<_>>();
    let to_samply = geometric_mean(&ratios(|one| one.ours.cpu_ms().over(&one.samply.cpu_ms())));
    report.ratio("Own CPU time against samply's, geometric mean", to_samply, 0.5, 0.2);
    let to_perf = geometric_mean(&ratios(|one| one.ours.cpu_ms().over(&one.perf.cpu_ms())));
    report.ratio("Own CPU time against perf's, geometric mean", to_perf, 0.2, 0.07);
    let memory = worst(&ratios(|one| one.ours.memory_mib().over(&one.samply.memory_mib())));
    report.ratio("Peak memory against samply's, worst program", memory, 1.0, 0.5);
    note_losses(report, "real", &all);
    Ok(())
}

pub fn synthetic_programs(bench: &Bench<'_>, report: &mut Report) -> Result<()> {
    let jobs = [10, FRAMES_IN_8_KIB, 100, 2000].map(Job::Deep).into_iter().chain([Job::ShortProcesses, Job::Threads]);
    let all = compare(bench, jobs.map(|job| (job, 1)))?;
    let small = all.iter().filter(|one| matches!(one.job, Job::Deep(..=FRAMES_IN_8_KIB)));
    let added: Vec<_> = small.map(|one| one.ours.added_ms(&one.alone).over(&one.perf.added_ms(&one.alone))).collect();
    report.ratio("Time added to the program against perf's, worst stack up to 8 KiB", worst(&added), 1.0, 0.7);
    note_losses(report, "synthetic", &all);
    Ok(())
}

fn note_losses(report: &mut Report, kind: &str, all: &[Comparison]) {
    if !all.is_empty() {
        let lost = all.iter().map(|one| one.ours.total(Stats::total_lost)).sum();
        report.none_of(&format!("Samples lost on the {kind} programs"), lost, true);
    }
}

fn compare(bench: &Bench<'_>, jobs: impl Iterator<Item = (Job, u32)>) -> Result<Vec<Comparison>> {
    let mut all = Vec::new();
    let table = Table::new(&["Program", "Its CPU time alone, ms", "Samples taken", "Lost", "Cut short"]);
    for (job, seconds) in jobs.filter(|(job, _)| bench.options.wants(&job.name())) {
        let profilers = [Profiler::None, STACKSLICE, Profiler::Samply, PERF];
        let [alone, ours, samply, perf] = bench.compare(profilers, RATE, job, seconds)?;
        let name = format!("{}, {seconds} s", job.name());
        let counts = [|stats: &Stats| stats.taken, Stats::total_lost, |stats: &Stats| stats.incomplete.values().sum()];
        let cpu = alone.each(|usage| usage.launched_cpu * 1e3).text(0);
        table.row(&name, [cpu].into_iter().chain(counts.map(|count| ours.total(count).to_string())));
        all.push(Comparison { job, name, alone, ours, samply, perf });
    }
    drop(table);
    print_quantity("Own CPU time, ms", &all, |runs, _| runs.cpu_ms());
    print_quantity("Time added to the program, ms", &all, Runs::added_ms);
    print_quantity("Own and added time, ms", &all, Runs::total_ms);
    print_quantity("Peak memory, MiB", &all, |runs, _| runs.memory_mib());
    Ok(all)
}

/// `quantity` is given the runs under a profiler, and those of the program alone.
fn print_quantity(heading: &str, all: &[Comparison], quantity: fn(&Runs, &Runs) -> Figures) {
    let table = Table::new(&[heading, "stackslice", "samply", "perf", "Against samply", "Against perf"]);
    for one in all {
        let [ours, samply, perf] = [&one.ours, &one.samply, &one.perf].map(|runs| quantity(runs, &one.alone));
        let ratios = [times(ours.over(&samply)), times(ours.over(&perf))];
        table.row(&one.name, [ours.text(1), samply.text(1), perf.text(1)].into_iter().chain(ratios));
    }
}
