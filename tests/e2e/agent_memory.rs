//! The agent's memory stays bounded, whatever its targets do.

use std::fs;

use anyhow::{Context, Result, ensure};
use stackslice_tests::agent::{Agent, answer};
use stackslice_tests::cases::CHAIN;
use stackslice_tests::cgroup::Cgroup;
use stackslice_tests::harness::Need::{Cgroups, Privileges, Program};
use stackslice_tests::harness::Test;
use stackslice_tests::process::wait_until;
use stackslice_tests::profile::{Profile, describe};
use stackslice_tests::target::Target;
use stackslice_tests::{profiler, programs, test};

const MAX_MEBIBYTES: u64 = 384;

pub fn tests() -> Vec<Test> {
    let chain = Program("chain");
    vec![test!(
        deep_varied_stacks_are_shortened_and_others_stay_whole,
        Privileges,
        Cgroups,
        Program("branching"),
        chain
    )]
}

fn check_peak(agent: &Agent) -> Result<()> {
    let status = fs::read_to_string(format!("/proc/{}/status", agent.process.pid()))?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).context("no VmHWM")?;
    let mebibytes = line.trim_end_matches("kB").trim().parse::<u64>()? >> 10;
    ensure!(mebibytes < MAX_MEBIBYTES, "the agent has taken {mebibytes} MiB");
    Ok(())
}

/// A request has the agent bring its metrics up to date, and add the samples so far to each open period.
fn update(agent: &Agent) -> Result<()> {
    ensure!(agent.get("/debug/pprof/profile?seconds=0.05")?.0 == 200);
    check_peak(agent)
}

fn of_process(profile: &Profile, target: &Target) -> Profile {
    profile.partition(|sample| sample.label("pid") == target.pid().to_string()).0
}

fn deep_varied_stacks_are_shortened_and_others_stay_whole() -> Result<()> {
    const DEPTH: usize = 40_000;
    let cgroup = Cgroup::new()?;
    let mut branching = programs::command("branching")?;
    branching.arg(DEPTH.to_string()).env("PACE_MS", "600000");
    let mut offender = Target::start(&mut cgroup.command("shared", &branching)?)?;
    let mut bystander = Target::start(&mut cgroup.command("shared", &programs::command("chain")?)?)?;
    let agent = Agent::start(profiler::command().args(["agent", "-F99", "--interval=1h", "--cgroup"]).arg(&cgroup.0))?;
    // With the one that `update` makes, these are as many as may be open.
    let requests = (0..15).map(|_| agent.ask("/debug/pprof/profile?seconds=300", "")).collect::<Result<Vec<_>>>()?;
    offender.process.send("\n")?;
    wait_until("stacks to be shortened", || {
        update(&agent)?;
        let shortened = agent.metric(r#"stackslice_samples_incomplete_total{reason="memory-limit"}"#)?;
        Ok((shortened > 20.0).then_some(()))
    })?;
    offender.process.signal(libc::SIGSTOP)?;
    bystander.work()?;
    update(&agent)?;

    let mut profiles = vec![agent.all_samples()?];
    profiles.push(Profile::parse(&answer(requests.into_iter().next().context("no request")?)?.1)?);
    for profile in profiles {
        CHAIN.check_at_least(&of_process(&profile, &bystander), 10)?;
        let (shortened, others) = of_process(&profile, &offender).partition(|sample| sample.end() == "memory-limit");
        ensure!(others.count(|sample| sample.user.len() > DEPTH) > 0, "none is whole:{}", describe(&others.samples));
        ensure!(shortened.total() > 20 && shortened.samples.iter().all(|sample| sample.user.len() <= 32));
        let in_leaf = shortened.count(|sample| sample.names().last() == Some(&"leaf"));
        ensure!(in_leaf > 0, "the innermost frames are missing:{}", describe(&shortened.samples));
    }
    Ok(())
}
