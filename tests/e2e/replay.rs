//! Each capture of the corpus gives the stacks that are stored beside it. No test here needs privileges or a tool.

use std::fs;

use anyhow::{Context, Result, ensure};
use stackslice_tests::corpus::{self, Entry};
use stackslice_tests::harness::Need::Host;
use stackslice_tests::harness::Test;
use stackslice_tests::report::Report;

pub fn tests() -> Vec<Test> {
    let test = |entry: Entry| {
        let name = format!("replay::{}::{}", entry.arch.name(), entry.case.name);
        Test::new(name, &[Host], move || has_its_stacks(&entry))
    };
    corpus::entries().map(test).collect()
}

fn has_its_stacks(entry: &Entry) -> Result<()> {
    let expected = fs::read_to_string(entry.stacks()).context("to record this case, run `cargo xtask corpus`")?;
    let report = Report::of(&[&entry.capture()])?;
    let found = corpus::list_stacks(&report.profile);
    ensure!(found == expected, "expected:\n{expected}found:\n{found}");
    ensure!(report.stats.total_lost() == 0 && !report.stderr.contains("warning"), "{}", report.stderr);
    // The stored stacks are themselves those that the program has by construction.
    entry.case.expected.check_at_least(&report.profile, corpus::LEAST_SAMPLES)
}
