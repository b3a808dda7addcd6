//! What becomes of the processes that a target leaves running.

use std::fs;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};
use stackslice_tests::harness::Need::{Host, Privileges, Program};
use stackslice_tests::harness::Test;
use stackslice_tests::process::{Process, run, shell};
use stackslice_tests::profiler::Recorder;
use stackslice_tests::{programs, test};
use tempfile::TempDir;

pub fn tests() -> Vec<Test> {
    vec![
        test!(with_a_duration_it_goes_on_until_the_last_descendant_ends, Privileges, Host, Program("chain")),
        test!(the_same_holds_for_a_running_process, Privileges, Host, Program("chain")),
        test!(the_duration_ends_it_while_a_descendant_lives, Privileges, Host),
        test!(without_a_duration_it_names_what_was_left_running, Privileges, Host),
    ]
}

/// The work is done by a grandchild, which begins only once the shell itself is gone. `$2` is made after it.
const DAEMON: &str = r#"( while grep -qs '^State:.[^Z]' /proc/$$/status; do sleep 0.01; done
    sleep 0.2; ( PACE_MS=100 "$1"; touch "$2" ) & ) &"#;

fn with_a_duration_it_goes_on_until_the_last_descendant_ends() -> Result<()> {
    let dir = TempDir::new()?;
    let done = dir.path().join("done");
    let command = shell(&format!("{DAEMON} exit 3"), &[&programs::path("chain")?, &done]);
    let recording = Recorder::new()?.args(["-d", "1h"]).start_command(&command)?.finish()?;
    ensure!(done.exists() && recording.status.code() == Some(3), "{}: {}", recording.status, recording.stderr);
    ensure!(recording.profile.count(|sample| sample.names().contains(&"leaf")) > 0, "{}", recording.stderr);
    Ok(())
}

fn the_same_holds_for_a_running_process() -> Result<()> {
    let dir = TempDir::new()?;
    let done = dir.path().join("done");
    let mut command = shell(&format!("read line || true; {DAEMON}"), &[&programs::path("chain")?, &done]);
    let target = Process::spawn(&mut command)?;
    let session = Recorder::new()?.pid(target.pid()).args(["-d", "1h"]).start()?;
    target.finish()?.success()?;
    let recording = session.finish()?.success()?;
    ensure!(done.exists(), "{}", recording.stderr);
    ensure!(recording.profile.count(|sample| sample.names().contains(&"leaf")) > 0, "{}", recording.stderr);
    Ok(())
}

fn the_duration_ends_it_while_a_descendant_lives() -> Result<()> {
    let recording = Recorder::new()?.args(["-d", "300ms"]).launch(&shell("sleep 600 & printf $!", &[]))?;
    let was_left_alone = fs::exists(format!("/proc/{}/cwd", recording.stdout))?;
    run(Command::new("sh").args(["-c", "kill $0", &recording.stdout]))?;
    let lasted = recording.profile.duration;
    ensure!(was_left_alone && lasted >= Duration::from_millis(300), "{lasted:?}: {}", recording.stderr);
    Ok(())
}

fn without_a_duration_it_names_what_was_left_running() -> Result<()> {
    let script = r#"sleep 600 & until grep -q sleep /proc/$!/comm; do :; done; printf $!"#;
    let recording = Recorder::new()?.launch(&shell(script, &[]))?;
    let pid = &recording.stdout;
    let was_left_alone = fs::exists(format!("/proc/{pid}/cwd"))?;
    run(Command::new("sh").args(["-c", "kill $0", pid]))?;
    ensure!(was_left_alone && recording.stderr.contains(&format!("sleep (pid {pid})")), "{}", recording.stderr);
    Ok(())
}
