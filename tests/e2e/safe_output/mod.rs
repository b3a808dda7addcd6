//! A recording leaks nothing, and destroys or loses no result.

mod addresses;
mod arguments;
mod descendants;
mod links;
mod results;
mod sources;

use std::path::Path;
use std::process::Command;

use anyhow::Result;
use stackslice_tests::harness::Test;
use stackslice_tests::process::{Finished, run, shell};
use stackslice_tests::{profiler, programs};

/// Another user, who need not have an account.
const STRANGER: u32 = 65534;

pub fn tests() -> Vec<Test> {
    let topics = [links::tests, addresses::tests, arguments::tests, sources::tests, results::tests, descendants::tests];
    topics.into_iter().flat_map(|tests| tests()).collect()
}

/// The profiler in `dir`, with options that hold no spaces. What it launches is paced to a tenth of a second.
fn stackslice(dir: &Path, options: &str) -> Command {
    let mut command = profiler::command();
    command.args(options.split_whitespace()).current_dir(dir).env("PACE_MS", "100");
    command
}

/// Runs a script in `dir`, with the program `chain` as `$1` and the folder of the test programs' sources as `$2`.
fn prepare(dir: &Path, script: &str) -> Result<Finished> {
    let sources = Path::new(env!("CARGO_MANIFEST_DIR")).join("programs");
    run(shell(&format!("umask 022; {script}"), &[&programs::path("chain")?, &sources]).current_dir(dir))?.success()
}
