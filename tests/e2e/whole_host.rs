//! What needs a kernel of its own: sampling every process, and changing the kernel's settings.

use std::time::Duration;
use std::{fs, thread};

use anyhow::{Result, ensure};
use stackslice_tests::cases::CHAIN;
use stackslice_tests::chain::Expected;
use stackslice_tests::harness::Need::{Alone, Guest, Privileges, Program};
use stackslice_tests::harness::Test;
use stackslice_tests::profile::{Profile, Sample, describe};
use stackslice_tests::profiler::Recorder;
use stackslice_tests::target::Target;
use stackslice_tests::{programs, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(all_sees_old_and_new_processes_and_leaves_idle_out, Guest, Alone, Privileges, Program("chain")),
        test!(all_sees_the_interrupts_that_an_idle_cpu_serves, Guest, Alone, Privileges, Program("paced-packets")),
        test!(kernel_threads_have_kernel_frames_alone, Guest, Alone, Privileges, Program("spawner")),
        test!(a_reused_pid_is_another_process, Guest, Alone, Privileges, Program("chain")),
        test!(hidden_kernel_addresses_get_one_warning, Guest, Alone, Privileges, Program("system-call")),
    ]
}

fn has_leaf(sample: &Sample, leaf: &str) -> bool {
    sample.names().last() == Some(&leaf)
}

fn all_sees_old_and_new_processes_and_leaves_idle_out() -> Result<()> {
    let mut old = Target::start(&mut programs::command("chain")?)?;
    let recording = Recorder::new()?.args(["--all"]).during(|| {
        old.work()?;
        Target::start(&mut programs::command("impostor")?)?.work()?;
        thread::sleep(Duration::from_millis(300));
        Ok(())
    })?;
    let (own, rest) = recording.profile.partition(|sample| sample.label("pid") == old.pid().to_string());
    CHAIN.check(&own)?;
    let (new, _) = rest.partition(|sample| has_leaf(sample, "impostor"));
    Expected::chains(&["MAIN outer middle impostor"]).check(&new)?;
    idle_task(&rest).map(drop)
}

fn has_kernel_frame(sample: &Sample, part_of_name: &str) -> bool {
    sample.kernel.iter().any(|frame| frame.name().contains(part_of_name))
}

/// The idle task's samples, all of which must be from within an interrupt.
fn idle_task(profile: &Profile) -> Result<Profile> {
    let (idle, _) = profile.partition(|sample| sample.label("process") == "swapper");
    let (_, idling) =
        idle.partition(|sample| has_kernel_frame(sample, "softirq") || has_kernel_frame(sample, "irq_exit"));
    ensure!(idling.total() == 0, "idle time was sampled:{}", describe(&idling.samples));
    Ok(idle)
}

fn all_sees_the_interrupts_that_an_idle_cpu_serves() -> Result<()> {
    let mut target = Target::start(&mut programs::command("paced-packets")?)?;
    let recording = Recorder::new()?.args(["--all"]).during(|| target.work())?;
    let idle = idle_task(&recording.profile)?;
    // Each of 2,000 packets takes a guest over 20 microseconds, which makes 40 samples or more.
    ensure!(idle.count(|sample| has_kernel_frame(sample, "tcp_")) >= 5, "{}", describe(&recording.profile.samples));
    ensure!(recording.stats.json["throttled"] == false, "{}", recording.stats.json);
    Ok(())
}

fn kernel_threads_have_kernel_frames_alone() -> Result<()> {
    // Kernel threads do the work of tearing network namespaces down.
    let mut command = programs::command("spawner")?;
    let mut target = Target::start(command.args(["20", "/bin/sh", "-c", "exec unshare -n true"]))?;
    let profile = Recorder::new()?.rate(499).args(["--all"]).during(|| target.work())?.profile;
    let is_kernel_thread = |sample: &Sample| {
        ["kworker", "ksoftirqd", "rcu_", "migration"].iter().any(|name| sample.label("process").starts_with(name))
    };
    Expected::chains(&[""]).under_kernel("kthread").check_at_least(&profile.partition(is_kernel_thread).0, 5)
}

fn a_reused_pid_is_another_process() -> Result<()> {
    const PID: u32 = 20_000;
    let recording = Recorder::new()?.args(["--all"]).during(|| {
        ["chain", "impostor"].into_iter().try_for_each(|program| {
            fs::write("/proc/sys/kernel/ns_last_pid", (PID - 1).to_string())?;
            let mut target = Target::start(&mut programs::command(program)?)?;
            ensure!(target.pid() == PID, "{program} got the pid {}", target.pid());
            target.work()
        })
    })?;
    let (own, _) = recording.profile.partition(|sample| sample.label("pid") == PID.to_string());
    for (program, leaf, expected) in
        [("chain", "leaf", CHAIN), ("impostor", "impostor", Expected::chains(&["MAIN outer middle impostor"]))]
    {
        let (working, _) = own.partition(|sample| has_leaf(sample, leaf));
        expected.check(&working)?;
        ensure!(working.samples.iter().all(|sample| sample.label("process") == program), "{}", describe(&own.samples));
    }
    Ok(())
}

fn hidden_kernel_addresses_get_one_warning() -> Result<()> {
    const SETTING: &str = "/proc/sys/kernel/kptr_restrict";
    let before = fs::read(SETTING)?;
    fs::write(SETTING, "2")?;
    let recording = Recorder::new().and_then(|recorder| recorder.attach(&mut programs::command("system-call")?));
    fs::write(SETTING, before)?;
    let recording = recording?;
    let warnings = recording.stderr.lines().filter(|line| line.contains("kptr_restrict")).count();
    ensure!(warnings == 1, "{warnings} warnings:\n{}", recording.stderr);
    Expected::chains(&["MAIN reader *read"]).on_the_way(&["MAIN reader *plt*"]).check(&recording.profile)
}
