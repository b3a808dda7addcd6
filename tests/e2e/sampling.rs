//! The right threads are sampled, each for its share of the time.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use stackslice_tests::cases::CHAIN;
use stackslice_tests::cgroup::Cgroup;
use stackslice_tests::chain::Expected;
use stackslice_tests::harness::Need::{Alone, Cgroups, Host, Privileges, Program};
use stackslice_tests::harness::Test;
use stackslice_tests::process::{Process, shell};
use stackslice_tests::profile::{Profile, describe};
use stackslice_tests::profiler::Recorder;
use stackslice_tests::target::Target;
use stackslice_tests::{machine, odds, programs, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(a_split_of_three_to_one_comes_out, Privileges, Host, Program("split")),
        test!(samples_times_period_is_the_cpu_time, Privileges, Host, Alone, Program("chain")),
        test!(halves_of_a_cycle_at_the_rate_of_sampling_get_half_each, Privileges, Host, Alone, Program("periodic")),
        test!(a_sixth_of_a_cycle_at_the_rate_of_sampling_gets_its_share, Privileges, Program("periodic")),
        test!(threads_that_start_later_are_seen, Privileges, Program("threads")),
        test!(shards_add_up_to_one_profile, Privileges, Host, Program("threads")),
        test!(thousands_of_threads_are_followed, Privileges, Alone, Host, Program("threads")),
        test!(tid_selects_one_thread, Privileges, Program("threads")),
        test!(pid_selects_each_process_listed_and_no_other, Privileges, Host, Program("chain"), Program("impostor")),
        test!(children_that_already_run_are_included, Privileges, Host, Program("chain")),
        test!(no_children_leaves_them_out, Privileges, Program("fork"), Program("first.so"), Program("second.so")),
        test!(cgroup_selects_its_subtree_and_no_other, Privileges, Cgroups, Program("chain"), Program("impostor")),
        test!(a_full_ring_is_counted_as_loss, Privileges, Program("recursion")),
    ]
}

const THREADS: Expected = Expected::chains(&["THREAD early leaf", "THREAD late leaf", "MAIN leaf"])
    .on_the_way(&[
        "MAIN spawn|*pthread_barrier_wait|*clock_gettime*|*plt* ...",
        "THREAD early|late *pthread_*|*plt* ...",
        "*clone*|libc.so.6+* start_thread|libc.so.6+*? *madvise|__*|libc.so.6+*?",
        // glibc frees a thread's state as it ends.
        "THREAD __*|libc.so.6+* ...",
    ])
    .in_exec_or_exit(0.01);

fn a_split_of_three_to_one_comes_out() -> Result<()> {
    let profile = Recorder::new()?.attach(programs::command("split")?.env("PACE_MS", "2000"))?.profile;
    ensure!(profile.total() > 1500, "only {} samples", profile.total());
    ensure_share(&profile, "heavy", 0.75)?;
    ensure_share(&profile, "light", 0.25)
}

fn samples_times_period_is_the_cpu_time() -> Result<()> {
    let mut target = Target::start(programs::command("chain")?.env("PACE_MS", "2000"))?;
    let before = target.process.cpu_time()?;
    let profile = Recorder::new()?.pid(target.pid()).during(|| target.work())?.profile;
    let used = target.process.cpu_time()? - before;
    ensure!(profile.sample_types == ["samples/count", "cpu/nanoseconds"], "{:?}", profile.sample_types);
    let summed = profile.samples.iter().map(|sample| sample.values[1]).sum();
    for seen in [profile.total() * profile.period, summed].map(Duration::from_nanos) {
        ensure!((seen.div_duration_f64(used) - 1.0).abs() <= 0.05, "{seen:?} in the profile, {used:?} used");
    }
    Ok(())
}

/// Records a program whose cycle is just the period of sampling, and one of whose equal `parts` is spent in `first`.
fn sample_in_step(rate: u32, parts: u32, cpu_milliseconds: u32) -> Result<Profile> {
    let mut command = programs::command("periodic")?;
    command.args([1_000_000 / rate, parts].map(|number| number.to_string()));
    Ok(Recorder::new()?.rate(rate).attach(command.env("PACE_MS", cpu_milliseconds.to_string()))?.profile)
}

fn ensure_share(profile: &Profile, name: &str, least: f64) -> Result<()> {
    let count = profile.count(|sample| sample.names().contains(&name));
    ensure!(odds::at_least(least, count, profile.total()), "{name} has {count} of {}", profile.total());
    Ok(())
}

// The next two state less than the true shares. Samples between two draws of the clock's periods are not independent,
// and the scheduler, whose tick is in step with the program too, may favour some part of the cycle.

fn halves_of_a_cycle_at_the_rate_of_sampling_get_half_each() -> Result<()> {
    let profile = sample_in_step(100, 2, 2000)?;
    ensure_share(&profile, "first", 0.3)?;
    ensure_share(&profile, "rest", 0.3)
}

fn a_sixth_of_a_cycle_at_the_rate_of_sampling_gets_its_share() -> Result<()> {
    let profile = sample_in_step(1000, 6, 1000)?;
    ensure_share(&profile, "first", 0.1)?;
    ensure_share(&profile, "rest", 0.75)
}

fn threads_that_start_later_are_seen() -> Result<()> {
    let profile = Recorder::new()?.attach(&mut programs::command("threads")?)?.profile;
    THREADS.check(&profile)?;
    for name in ["early", "late"] {
        let (own, _) = profile.partition(|sample| sample.names().ends_with(&[name, "leaf"]));
        let labelled = own.count(|sample| sample.label("thread") == name && sample.label("tid") != sample.label("pid"));
        ensure!(labelled == own.total(), "{name} is labelled {:?}", own.samples[0].labels);
    }
    Ok(())
}

fn shards_add_up_to_one_profile() -> Result<()> {
    let recording = Recorder::new()?.args(["--shards", "2"]).attach(&mut programs::command("threads")?)?;
    ensure!(recording.stderr.contains("shards: 2,"), "needs two CPUs:\n{}", recording.stderr);
    THREADS.check(&recording.profile)
}

fn thousands_of_threads_are_followed() -> Result<()> {
    let recording = Recorder::new()?.attach(programs::command("threads")?.arg("3000"))?;
    // To read the process's clock, the kernel adds up all its threads.
    THREADS.share(0.8).check(&recording.profile)
}

fn tid_selects_one_thread() -> Result<()> {
    let mut target = Target::start(&mut programs::command("threads")?)?;
    let pid = target.pid().to_string();
    let mut tids = fs::read_dir(format!("/proc/{pid}/task"))?.flatten().map(|entry| entry.file_name());
    let early = tids.find(|tid| *tid != *pid).context("no second thread")?;
    let recorder = Recorder::new()?.pid(target.pid()).args(["--tid".as_ref(), early.as_os_str()]);
    let profile = recorder.during(|| target.work())?.profile;
    ensure!(profile.samples.iter().all(|sample| early == sample.label("tid")), "{}", describe(&profile.samples));
    let expected = Expected::chains(&["THREAD early leaf"]).on_the_way(THREADS.on_the_way).in_exec_or_exit(0.01);
    expected.check_at_least(&profile, machine::least_samples(machine::run_time() / 8, machine::rate()))
}

/// A busy process that no recording should see.
fn bystander() -> Result<Process> {
    Process::spawn(programs::command("impostor")?.env("PACE_MS", "3000"))
}

fn pid_selects_each_process_listed_and_no_other() -> Result<()> {
    let mut targets =
        [Target::start(&mut programs::command("chain")?)?, Target::start(&mut programs::command("chain")?)?];
    let pids = targets.each_ref().map(|target| target.pid().to_string());
    let recording = Recorder::new()?.args(["--pid", &pids.join(",")]).during(|| {
        let _bystander = bystander()?;
        targets.iter_mut().try_for_each(Target::work)
    })?;
    let (first, second) = recording.profile.partition(|sample| sample.label("pid") == pids[0]);
    ensure!(second.samples.iter().all(|sample| sample.label("pid") == pids[1]), "{}", describe(&second.samples));
    CHAIN.check(&first)?;
    CHAIN.check(&second)
}

fn children_that_already_run_are_included() -> Result<()> {
    let mut grandparent = shell(r#"sh -c '"$0"; true' "$1"; true"#, &[&programs::path("chain")?]);
    CHAIN.check(&Recorder::new()?.attach(&mut grandparent)?.profile)
}

fn no_children_leaves_them_out() -> Result<()> {
    let libraries = [programs::path("first.so")?, programs::path("second.so")?];
    let mut target = Target::start(programs::command("fork")?.args(libraries))?;
    let pid = target.pid();
    let profile = Recorder::new()?.pid(pid).args(["--no-children"]).during(|| target.work())?.profile;
    let least = machine::least_samples(machine::run_time() / 2, machine::rate());
    let own = profile.count(|sample| sample.label("pid") == pid.to_string());
    ensure!(own == profile.total() && own >= least, "{}", describe(&profile.samples));
    Ok(())
}

fn cgroup_selects_its_subtree_and_no_other() -> Result<()> {
    let outer = Cgroup::new()?;
    let inner = Cgroup::under(&outer.0)?;
    let mut member = Target::start(&mut programs::command("chain")?)?;
    let mut newcomer = Target::start(&mut programs::command("chain")?)?;
    fs::write(outer.0.join("cgroup.procs"), member.pid().to_string())?;
    let recording = Recorder::new()?.args(["--cgroup".as_ref(), outer.0.as_os_str()]).during(|| {
        let _bystander = bystander()?;
        fs::write(inner.0.join("cgroup.procs"), newcomer.pid().to_string())?;
        member.work()?;
        newcomer.work()
    })?;
    let (first, second) = recording.profile.partition(|sample| sample.label("pid") == member.pid().to_string());
    CHAIN.check(&first).context("the member")?;
    CHAIN.check(&second).context("the process that joined later")
}

fn a_full_ring_is_counted_as_loss() -> Result<()> {
    let mut target = Target::start(programs::command("recursion")?.args(["30", "1000"]))?;
    let options = ["--ring-size", "256KiB", "--max-stack", "64KiB"];
    let mut session = Recorder::new()?.pid(target.pid()).args(options).start()?;
    session.process.signal(libc::SIGSTOP)?;
    target.work()?;
    session.process.signal(libc::SIGCONT)?;
    let recording = session.interrupt()?;
    let stats = &recording.stats;
    let least = machine::least_samples(machine::run_time(), machine::rate());
    ensure!(stats.taken >= least && stats.samples > 0 && stats.total_lost() > 0, "{}", stats.json);
    ensure!(stats.lost.keys().eq(["ring-full"]) && stats.json["throttled"] == false, "{}", stats.json);
    ensure!(recording.stderr.contains("lost"), "the summary does not tell of the loss:\n{}", recording.stderr);
    let (whole, cut) = recording.profile.partition(|sample| sample.end() == "complete");
    ensure!(cut.samples.iter().all(|sample| sample.end() == "ring-pressure"), "{}", describe(&cut.samples));
    Expected::chains(&["MAIN descend{30} leaf"]).check_at_least(&whole, 1)
}
