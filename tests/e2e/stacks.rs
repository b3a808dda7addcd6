//! One test for each hard case of unwinding.

use anyhow::Result;
use stackslice_tests::cases::{self, Case};
use stackslice_tests::harness::Need::{Privileges, Program};
use stackslice_tests::harness::Test;
use stackslice_tests::machine;
use stackslice_tests::profiler::Recorder;

pub fn tests() -> Vec<Test> {
    let test = |case: &'static Case| {
        Test::new(format!("stacks::{}", case.name), &[Privileges, Program(case.program)], || has_its_chains(case))
    };
    cases::ALL.iter().map(test).collect()
}

fn has_its_chains(case: &Case) -> Result<()> {
    let recording = Recorder::new()?.args(case.options).attach(&mut case.command(machine::run_time())?)?;
    case.expected.check(&recording.profile)
}
