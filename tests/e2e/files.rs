//! Frames are named from the file that was mapped, whatever its path now leads to.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use stackslice_tests::cases::CHAIN;
use stackslice_tests::chain;
use stackslice_tests::harness::Need::{self, Host, Privileges, Program, Tool};
use stackslice_tests::harness::Test;
use stackslice_tests::process::{Process, shell};
use stackslice_tests::profile::{Profile, describe};
use stackslice_tests::profiler::{self, Recorder, wrapped};
use stackslice_tests::target::Target;
use stackslice_tests::{machine, programs, test};
use tempfile::TempDir;

const PROGRAMS: Need = Program("chain");

pub fn tests() -> Vec<Test> {
    vec![
        test!(deleted_before_the_recording, Privileges, PROGRAMS),
        test!(replaced_before_the_recording, Privileges, Host, PROGRAMS),
        test!(replaced_during_the_recording, Privileges, Host, PROGRAMS),
        test!(rebuilt_between_two_runs, Privileges, Host, PROGRAMS),
        test!(an_inode_reused_for_other_content, Privileges, PROGRAMS),
        test!(run_from_a_memfd, Privileges, Host, Program("memfd")),
        test!(odd_paths_of_running_programs, Privileges, Host, PROGRAMS),
        test!(odd_paths_of_launched_programs, Privileges, Host, PROGRAMS),
        test!(another_file_at_that_path_outside_the_mount_namespace, Privileges, Host, PROGRAMS),
        test!(on_overlayfs, Privileges, PROGRAMS),
        test!(in_two_snapshots_of_one_btrfs_image, Privileges, Tool("mkfs.btrfs"), Tool("btrfs"), PROGRAMS),
        test!(
            an_ended_process_gets_no_names_from_another_snapshot,
            Privileges,
            Tool("mkfs.btrfs"),
            Tool("btrfs"),
            PROGRAMS
        ),
        test!(replaced_from_another_layer_of_overlayfs, Privileges, Tool("mkfs.btrfs"), Tool("btrfs"), PROGRAMS),
        test!(copied_up_on_overlayfs_while_mapped, Privileges, Host, Need::Arch(machine::Arch::X86_64), PROGRAMS),
        test!(in_a_pid_namespace, Privileges, PROGRAMS),
        test!(the_profiler_in_a_pid_namespace, Privileges, PROGRAMS),
    ]
}

fn replace(path: &Path) -> Result<()> {
    programs::copy("impostor", &path.with_extension("new"))?;
    Ok(fs::rename(path.with_extension("new"), path)?)
}

/// Runs a copy of `chain`, with one change to its path before the recording and one during it.
fn check_copy(before: fn(&Path) -> Result<()>, during: fn(&Path) -> Result<()>) -> Result<()> {
    let dir = TempDir::new()?;
    let path = dir.path().join("program");
    programs::copy("chain", &path)?;
    let mut target = Target::start(&mut programs::command_at(&path))?;
    before(&path)?;
    let recording = Recorder::new()?.pid(target.pid()).during(|| during(&path).and_then(|()| target.work()))?;
    CHAIN.check(&recording.profile)
}

fn deleted_before_the_recording() -> Result<()> {
    check_copy(|path| Ok(fs::remove_file(path)?), |_| Ok(()))
}

fn replaced_before_the_recording() -> Result<()> {
    check_copy(replace, |_| Ok(()))
}

fn replaced_during_the_recording() -> Result<()> {
    check_copy(|_| Ok(()), replace)
}

/// Checks a launched run, which also has samples from starting and ending: one run's worth have this leaf, with the
/// right chain and all in one process.
fn check_one_run(profile: &Profile, leaf: &str) -> Result<()> {
    let (own, _) = profile.partition(|sample| sample.names().last() == Some(&leaf));
    let pid = own.samples.first().map(|sample| sample.label("pid"));
    let right = own.count(|sample| {
        let whole = sample.end() == "complete" && chain::matches(&format!("MAIN outer middle {leaf}"), &sample.names());
        whole && Some(sample.label("pid")) == pid
    });
    let least = machine::least_samples(machine::run_time(), machine::rate());
    ensure!(right == own.total() && right >= least, "no one run of {leaf}:{}", describe(&profile.samples));
    Ok(())
}

/// Launches a script that gets `chain`, `impostor` and a path to put them at.
fn launch_script(script: &str) -> Result<Profile> {
    let dir = TempDir::new()?;
    let paths = [&*programs::path("chain")?, &programs::path("impostor")?, &dir.path().join("program")];
    Ok(Recorder::new()?.launch(&shell(script, &paths))?.profile)
}

fn rebuilt_between_two_runs() -> Result<()> {
    let profile = launch_script(r#"cp "$1" "$3"; "$3"; rm "$3"; cp "$2" "$3"; "$3"; rm "$3""#)?;
    check_one_run(&profile, "leaf")?;
    check_one_run(&profile, "impostor")
}

/// The first run's content is gone, so it may go unnamed, but must not borrow the second's names.
fn an_inode_reused_for_other_content() -> Result<()> {
    check_one_run(&launch_script(r#"cp "$1" "$3"; "$3"; cat "$2" > "$3"; "$3""#)?, "impostor")
}

/// Checks a program both ways in which its mappings are learnt: from `/proc`, and from the kernel's records.
fn check_attached_and_launched(command: impl Fn() -> Result<Command>) -> Result<()> {
    CHAIN.check(&Recorder::new()?.attach(&mut command()?)?.profile).context("attached")?;
    check_one_run(&Recorder::new()?.launch(&command()?)?.profile, "leaf").context("launched")
}

fn run_from_a_memfd() -> Result<()> {
    check_attached_and_launched(|| {
        let mut command = programs::command("memfd")?;
        command.arg(programs::path("chain")?);
        Ok(command)
    })
}

/// A copy of `chain` at a path that is hard to parse, with impostors where a careless reading of it would lead.
fn at_odd_path(dir: &TempDir) -> Result<Command> {
    for folder in [&b"two words\nand \xff a line"[..], b"two words\\012and \xff a line"] {
        let folder = dir.path().join(OsStr::from_bytes(folder));
        fs::create_dir(&folder)?;
        programs::copy("impostor", &folder.join("program"))?;
        programs::copy("impostor", &folder.join("program (deleted)"))?;
    }
    let path = dir.path().join(OsStr::from_bytes(b"two words\nand \xff a line/program (deleted)"));
    programs::copy("chain", &path)?;
    Ok(programs::command_at(&path))
}

fn odd_paths_of_running_programs() -> Result<()> {
    let dir = TempDir::new()?;
    CHAIN.check(&Recorder::new()?.attach(&mut at_odd_path(&dir)?)?.profile)
}

fn odd_paths_of_launched_programs() -> Result<()> {
    let dir = TempDir::new()?;
    check_one_run(&Recorder::new()?.launch(&at_odd_path(&dir)?)?.profile, "leaf")
}

/// Runs `dir/program` in a mount namespace where `mounts` has put `chain` there. Outside, it is the impostor.
fn check_mounted(mounts: &str) -> Result<()> {
    let dir = TempDir::new()?;
    programs::copy("impostor", &dir.path().join("program"))?;
    let script = format!(r#"mount -t tmpfs none "$2"; cd "$2"; {mounts}; exec "$2/program""#);
    let chain = programs::path("chain")?;
    check_attached_and_launched(|| Ok(wrapped(&["unshare", "-m"], &shell(&script, &[&chain, dir.path()]))))
}

fn another_file_at_that_path_outside_the_mount_namespace() -> Result<()> {
    check_mounted(r#"cp "$1" program"#)
}

fn on_overlayfs() -> Result<()> {
    // With layers on two file systems, stat and the kernel's records give different devices.
    check_mounted(
        r#"mkdir lower upper work; mount -t tmpfs none lower; cp "$1" lower/program
        mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work none "$2""#,
    )
}

/// The process runs on with the lower file, which no path leads to any more.
fn copied_up_on_overlayfs_while_mapped() -> Result<()> {
    let dir = TempDir::new()?;
    // The loader maps it as it would a library, which leaves it open to writes.
    let script = r#"mount -t tmpfs none "$2"; cd "$2"; mkdir lower upper work merged; cp "$1" lower/program
        mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work none merged
        exec /lib64/ld-linux-x86-64.so.2 merged/program"#;
    let inside = shell(script, &[&programs::path("chain")?, dir.path()]);
    let mut target = Target::start(&mut wrapped(&["unshare", "-m"], &inside))?;
    fs::write(format!("/proc/{}/cwd/merged/program", target.pid()), fs::read(programs::path("impostor")?)?)?;
    let recording = Recorder::new()?.pid(target.pid()).during(|| target.work())?;
    let misnamed = recording.profile.count(|sample| sample.names().contains(&"impostor"));
    ensure!(misnamed == 0 && recording.stderr.contains("rewritten while in use"), "{}", recording.stderr);
    Ok(())
}

/// Launches a script on a new btrfs, where `one` and `two` are snapshots of one empty image. `chain` is `one/app` and
/// the impostor is `two/app`, under the same inode number. The script runs each once.
fn check_on_btrfs(script: &str) -> Result<()> {
    let dir = TempDir::new()?;
    let script = format!(
        r#"cd "$3"; truncate -s 128M disk; mkfs.btrfs -q disk; mkdir top run; mount -o loop disk top; cd top
        btrfs subvolume create image; touch image/app
        btrfs subvolume snapshot image one; btrfs subvolume snapshot image two
        cat "$1" >one/app; cat "$2" >two/app; chmod +x one/app two/app; touch -d yesterday one/app
        {script}"#
    );
    let inside = shell(&script, &[&programs::path("chain")?, &programs::path("impostor")?, dir.path()]);
    let profile = Recorder::new()?.launch(&wrapped(&["unshare", "-m"], &inside))?.profile;
    check_one_run(&profile, "leaf")?;
    check_one_run(&profile, "impostor")
}

fn in_two_snapshots_of_one_btrfs_image() -> Result<()> {
    check_on_btrfs(r#"for snapshot in one two; do mount --bind $snapshot "$3/run"; "$3/run/app"; done"#)
}

/// The profiler is stopped while two programs run in the snapshot `two`. It can then only look at the parent's `one`,
/// where `same` is the file that ran and `rewritten` is not.
fn an_ended_process_gets_no_names_from_another_snapshot() -> Result<()> {
    let dir = TempDir::new()?;
    let script = r#"cd "$3"; truncate -s 128M disk; mkfs.btrfs -q disk; mkdir top run; mount -o loop disk top; cd top
        btrfs subvolume create one; cp "$1" one/same; cp "$2" one/rewritten
        btrfs subvolume snapshot one two; cat "$1" >two/rewritten
        mount --bind one "$3/run"; echo ready; read -r line
        mount --bind two "$3/run"; "$3/run/same"; "$3/run/rewritten"; umount "$3/run"; echo done; read -r line"#;
    let inside = shell(script, &[&programs::path("chain")?, &programs::path("impostor")?, dir.path()]);
    let mut target = Target { process: Process::spawn(&mut wrapped(&["unshare", "-m"], &inside))? };
    target.process.wait_for("ready\n")?;
    let mut session = Recorder::new()?.pid(target.pid()).start()?;
    session.process.signal(libc::SIGSTOP)?;
    target.work()?;
    session.process.signal(libc::SIGCONT)?;
    let profile = session.interrupt()?.profile;
    let (rewritten, others) = profile.partition(|sample| sample.label("process") == "rewritten");
    let misnamed = rewritten.count(|sample| sample.names().contains(&"impostor"));
    ensure!(rewritten.total() > 0 && misnamed == 0, "{}", describe(&profile.samples));
    check_one_run(&others, "leaf")
}

fn replaced_from_another_layer_of_overlayfs() -> Result<()> {
    check_on_btrfs(
        r#"mkdir two/upper two/work; mv two/app two/upper/new
        mount -t overlay -o lowerdir=one,upperdir=two/upper,workdir=two/work none "$3/run"
        cd "$3/run"; ./app; rm app; mv new app; ./app"#,
    )
}

fn in_a_pid_namespace() -> Result<()> {
    let mut target = Target::start(&mut wrapped(&["unshare", "-pf"], &programs::command("chain")?))?;
    let outer_pid = target.process.child()?;
    let profile = Recorder::new()?.pid(outer_pid).during(|| target.work())?.profile;
    CHAIN.check(&profile)?;
    ensure!(profile.samples.iter().all(|sample| sample.label("pid") == outer_pid.to_string()), "another pid");
    Ok(())
}

fn the_profiler_in_a_pid_namespace() -> Result<()> {
    // The shell is process 1 and the program 2. The recording ends with the program; the namespace outlives both.
    let init = shell(r#""$1"; read -r line"#, &[&programs::path("chain")?]);
    let mut target = Target::start(&mut wrapped(&["unshare", "-pfm", "--mount-proc"], &init))?;
    let enter = ["nsenter", "-p", "-m", "-t", &target.process.child()?.to_string()];
    let session = Recorder::with_command(wrapped(&enter, &profiler::command()))?.pid(2).start()?;
    target.work()?;
    target.process.send("\n")?;
    let profile = session.finish()?.success()?.profile;
    ensure!(profile.samples.iter().all(|sample| sample.label("pid") == "2"), "{:?}", profile.samples[0].labels);
    check_one_run(&profile, "leaf")
}
