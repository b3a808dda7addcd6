//! Stacks that unwind tables alone do not give: hand-written assembly, LuaJIT, greenlets and SVE.

use anyhow::Result;
use stackslice_tests::chain::Expected;
use stackslice_tests::harness::Need::{OncePerArch, Privileges, Program};
use stackslice_tests::harness::Test;
use stackslice_tests::profiler::Recorder;
use stackslice_tests::{programs, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(a_table_may_rely_on_a_scratch_register, Privileges, OncePerArch, Program("assembly")),
        test!(assembly_may_keep_its_stack_pointer_in_another_register, Privileges, OncePerArch, Program("assembly")),
    ]
}

fn a_table_may_rely_on_a_scratch_register() -> Result<()> {
    let recording = Recorder::new()?.attach(programs::command("assembly")?.arg("scratch"))?;
    Expected::chains(&["MAIN outer scratch helper"]).check(&recording.profile)
}

fn assembly_may_keep_its_stack_pointer_in_another_register() -> Result<()> {
    let recording = Recorder::new()?.attach(programs::command("assembly")?.arg("kernel"))?;
    Expected::chains(&["MAIN outer kernel"]).check(&recording.profile)
}
