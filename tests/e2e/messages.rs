//! Messages name the true cause, and a cure that works.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use stackslice_tests::harness::Need::{Host, Privileges, Program, Tool};
use stackslice_tests::harness::Test;
use stackslice_tests::offline::inspect;
use stackslice_tests::process::{Process, run, shell};
use stackslice_tests::profiler::{self, Recorder};
use stackslice_tests::target::Target;
use stackslice_tests::{programs, test};
use tempfile::TempDir;

pub fn tests() -> Vec<Test> {
    vec![
        test!(a_program_in_place_of_a_subcommand_is_told_of_the_dashes, Host),
        test!(a_name_selects_every_process_that_has_it, Privileges, Program("chain"), Host),
        test!(too_few_open_files_to_start_are_named_as_the_cause, Privileges, Host),
        test!(too_few_open_files_for_the_mapped_ones_are_named_as_the_cause, Privileges, Tool("gcc"), Host),
        test!(a_uprobe_on_a_stripped_file_says_so, Privileges, Program("chain-stripped"), Host),
        test!(a_process_title_is_shown_without_its_padding, Privileges, Tool("perl"), Host),
        test!(a_stripped_system_file_is_told_its_package_and_server, Privileges, Tool("dpkg"), Tool("gzip"), Host),
    ]
}

fn refusal(arguments: &[&str]) -> Result<String> {
    let dir = TempDir::new()?;
    let finished = run(profiler::command().args(arguments).current_dir(&dir))?;
    ensure!(!finished.status.success(), "{arguments:?}: {finished:?}");
    Ok(finished.stderr)
}

fn a_program_in_place_of_a_subcommand_is_told_of_the_dashes() -> Result<()> {
    for (arguments, has_hint) in [(&["./prog"][..], true), (&["./reporter"], true), (&["inspect", "x"], false)] {
        let said = refusal(arguments)?;
        ensure!(said.contains("after `--`") == has_hint, "{arguments:?}: {said}");
    }
    Ok(())
}

fn a_name_selects_every_process_that_has_it() -> Result<()> {
    // No other process has this name, and the kernel keeps only its start.
    let (dir, name) = (TempDir::new()?, format!("n{}-with-a-long-ending", std::process::id()));
    let said = refusal(&["-p", &name])?;
    ensure!(said.contains(&format!("no process is named {name}")) && said.lines().count() == 1, "{said}");

    let path = dir.path().join(&name);
    programs::copy("chain", &path)?;
    let start = || Target::start(&mut programs::command_at(&path));
    let mut targets = [start()?, start()?, Target::start(&mut programs::command("chain")?)?];
    let recording = Recorder::new()?.args(["-p", &name]).during(|| targets.iter_mut().try_for_each(Target::work))?;
    let is_sampled = |target: Target| recording.profile.count(|it| it.label("pid") == target.pid().to_string()) > 0;
    ensure!(targets.map(is_sampled) == [true, true, false], "{}", recording.stderr);
    Ok(())
}

fn too_few_open_files_to_start_are_named_as_the_cause() -> Result<()> {
    let said = run(&mut shell("ulimit -n 32; exec $1 -o /dev/null -- true", &[&profiler::path()]))?.stderr;
    ensure!(said.contains("Too many open files") && said.ends_with("; raise `ulimit -n`\n"), "{said}");
    Ok(())
}

fn too_few_open_files_for_the_mapped_ones_are_named_as_the_cause() -> Result<()> {
    // The program maps more files than the profiler may open, and only then the one in which it works.
    const SCRIPT: &str = r#"
        echo 'void work(void) { for (volatile int i = 0; i < 100000000; i++); }' | gcc -shared -xc - -o 300.so
        seq -f %g.so 0 299 | xargs sh -c 'tee "$@" <300.so >/dev/null' sh
        gcc -xc - -o app <<END
#include <dlfcn.h>
#include <stdio.h>
#include <unistd.h>
int main(void) {
    void *last;
    char path[20];
    for (int number = 0; number <= 300; number++) {
        sprintf(path, "./%d.so", number);
        last = dlopen(path, RTLD_NOW);
        usleep(500);
    }
    ((void (*)(void))dlsym(last, "work"))();
}
END
        ulimit -n 256
        $1 -F 999 -- ./app"#;
    let dir = TempDir::new()?;
    let said = run(shell(SCRIPT, &[&profiler::path()]).current_dir(&dir))?.success()?.stderr;
    ensure!(said.contains("300.so: the profiler may not hold so many files open: raise `ulimit -n`"), "{said}");
    Ok(())
}

fn a_uprobe_on_a_stripped_file_says_so() -> Result<()> {
    let event = format!("uprobe:{}:leaf", programs::path("chain-stripped")?.display());
    let said = refusal(&["-e", &event, "--", "true"])?;
    ensure!(said.contains("the file is stripped") && said.contains("unstripped build"), "{said}");
    Ok(())
}

fn a_process_title_is_shown_without_its_padding() -> Result<()> {
    let script = r#"$0 = "server: idle" . "\0" x 40; print STDERR "titled\n"; sleep 60"#;
    let mut server = Process::spawn(Command::new("perl").args(["-e", script]).env_clear())?;
    server.wait_for("titled")?;
    let (dir, pid) = (TempDir::new()?, server.pid().to_string());
    let capture = dir.path().join("x.slices");
    run(profiler::command().args(["--arguments", "-d", "50ms", "-p", &pid, "-o"]).arg(&capture))?.success()?;
    let rows = inspect("processes", &capture, &[])?;
    ensure!(rows.first().context("no process")?["arguments"] == serde_json::json!(["server: idle"]), "{rows:?}");
    Ok(())
}

fn a_stripped_system_file_is_told_its_package_and_server() -> Result<()> {
    let dir = TempDir::new()?;
    let input = dir.path().join("input");
    fs::write(&input, stackslice_tests::synthetic::folded_stacks(5000))?;
    let said = Recorder::new()?.launch(Command::new("gzip").arg("-9").arg(input))?.stderr;
    ensure!(said.contains("gzip: it is stripped: install gzip-dbgsym, or set DEBUGINFOD_URLS=https://"), "{said}");
    Ok(())
}
