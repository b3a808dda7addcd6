//! OCaml 5 programs, whose stacks are spread over fibers in the heap and the thread's own stack.

use anyhow::{Result, ensure};
use stackslice_tests::chain::matches;
use stackslice_tests::harness::Need::{FullTier, Privileges, Program};
use stackslice_tests::harness::Test;
use stackslice_tests::profile::describe;
use stackslice_tests::profiler::Recorder;
use stackslice_tests::report::{Report, ensure_same};
use stackslice_tests::{machine, odds, programs, test};

/// The runtime's way from the C library to the program's loop.
const START: &str = "MAIN caml_*+ caml_start_program caml_program *.entry *.repeat_*";
/// The least share of its time that the program spends in a scenario's chain. The rest is its start and its loop.
const SHARE: f64 = 0.9;

const SCENARIOS: &[(&str, &str)] = &[
    ("compute", "START *.compute_* *.spin_*"),
    ("digest", "START *.digest_* ... caml_c_call caml_md5_string ..."),
    ("compare", "START *.compare_* *.descend_*{101} caml_string_compare ..."),
    ("callback", "START *.collect_* caml_c_call caml_gc_full_major ... caml_start_program *.finalise_* *.spin_*"),
    (
        "effects",
        "START *.handled_* caml_runstack *.handled_* caml_runstack *.digest_* ... caml_c_call caml_md5_string ...",
    ),
    ("domain", "THREAD domain_thread_func ... *.repeat_* *.digest_* ... caml_c_call caml_md5_string ..."),
];

pub fn tests() -> Vec<Test> {
    let needs = [Privileges, Program("switches"), FullTier];
    let test = |&(name, chain)| Test::new(format!("ocaml::{name}"), &needs, move || has_its_chain(name, chain));
    let waiting = test!(a_blocked_thread_has_its_chain, Privileges, Program("switches"), FullTier);
    SCENARIOS.iter().map(test).chain([waiting]).collect()
}

fn has_its_chain(scenario: &str, chain: &str) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let capture = folder.path().join("x.slices");
    let mut command = programs::command("switches")?;
    command.args([scenario, &machine::run_time().as_millis().to_string()]);
    let profile =
        Recorder::new()?.args(["--symbols=names", "--also-capture"]).args([&capture]).launch(&command)?.profile;

    let chain = chain.replace("START", START);
    let right = profile.count(|sample| sample.end() == "complete" && matches(&chain, &sample.names()));
    let total = profile.total();
    ensure!(odds::at_least(SHARE, right, total), "{right} of {total} are {chain}:{}", describe(&profile.samples));
    ensure_same(&profile, &Report::of(&[&capture, &"--symbols=names"])?.profile)
}

fn a_blocked_thread_has_its_chain() -> Result<()> {
    let profile = Recorder::new()?
        .args(["-e", "off-cpu"])
        .launch(programs::command("switches")?.args(["domain", "200"]))?
        .profile;
    let joining = profile.sum_under("MAIN caml_*+ caml_program *.entry ... caml_c_call caml_ml_condition_wait ...", 1);
    ensure!(joining > 0, "{}", describe(&profile.samples));
    Ok(())
}
