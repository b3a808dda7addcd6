//! `stackslice diff`, on real runs of a program and on profiles whose changes are known exactly.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use stackslice_tests::harness::Need::{Host, Privileges, Program};
use stackslice_tests::harness::Test;
use stackslice_tests::process::run;
use stackslice_tests::profiler::{self, Recorder, Recording};
use stackslice_tests::{programs, test};
use tempfile::TempDir;

pub fn tests() -> Vec<Test> {
    vec![
        test!(repeated_runs_pass_and_a_function_a_fifth_slower_fails, Privileges, Program("regress"), Host),
        test!(the_gate_heeds_its_limit_the_noise_and_the_least_share, Host),
        test!(folders_of_runs_allow_for_a_function_that_varies, Host),
        test!(a_capture_is_no_different_from_its_own_profile_in_any_format, Host),
        test!(a_flame_graph_is_written_beside_the_table_even_when_the_gate_fails, Host),
        test!(errors_have_a_status_of_their_own, Host),
    ]
}

#[derive(Debug)]
struct Outcome {
    status: i32,
    table: String,
    stderr: String,
}

fn diff(before: &Path, after: &Path, options: &[&str]) -> Result<Outcome> {
    let finished = run(profiler::command().arg("diff").args([before, after]).args(options))?;
    let status = finished.status.code().context("it was killed")?;
    Ok(Outcome { status, table: finished.stdout_text(), stderr: finished.stderr })
}

impl Outcome {
    /// The table's word on the self time of a function that has some.
    fn change(&self, function: &str) -> Option<&str> {
        self.table.lines().find(|line| line.ends_with(&format!("  {function}")))?.split_whitespace().nth(2)
    }
}

fn diff_folded(before: &str, after: &str, options: &[&str]) -> Result<Outcome> {
    let dir = TempDir::new()?;
    let paths = ["before", "after"].map(|name| dir.path().join(name));
    fs::write(&paths[0], before)?;
    fs::write(&paths[1], after)?;
    diff(&paths[0], &paths[1], options)
}

/// With 15,000 samples a run or more, the gate's 10% is four standard deviations from no change, and as many from
/// a fifth more in `parse`. The program stops by its CPU time, so a busy machine does not thin the samples.
fn repeated_runs_pass_and_a_function_a_fifth_slower_fails() -> Result<()> {
    let record = |parse: &str, render: &str, millis: &str| -> Result<Recording> {
        let mut program = programs::command("regress")?;
        Recorder::new()?.rate(4999).attach(program.args([parse, render]).env("PACE_MS", millis))
    };
    // What the kernel does for other work on a busy machine truly differs between runs.
    let gate = |before: &Recording, after: &Recording| {
        diff(&before.path(), &after.path(), &["--fail-above", "10", "--min-percent", "10"])
    };
    let runs = [record("100", "100", "4000")?, record("100", "100", "3000")?, record("100", "100", "3500")?];
    for (before, after) in [(0, 1), (1, 0), (0, 2), (2, 0), (1, 2), (2, 1)] {
        let same = gate(&runs[before], &runs[after])?;
        ensure!(same.status == 0 && same.change("parse").is_some(), "{}{}", same.table, same.stderr);
    }

    let slower = gate(&runs[0], &record("120", "100", "4000")?)?;
    let growth = slower.change("parse").and_then(|change| change.trim_end_matches('%').parse::<i32>().ok());
    ensure!(slower.status == 1 && matches!(growth, Some(10..=32)), "{}{}", slower.table, slower.stderr);
    ensure!(slower.stderr.contains("self: parse") && !slower.stderr.contains("render"), "{}", slower.stderr);

    let faster = gate(&runs[0], &record("100", "40", "2000")?)?;
    let has_shrunk = faster.change("render").is_some_and(|change| change.starts_with('-'));
    ensure!(faster.status == 0 && has_shrunk, "{}{}", faster.table, faster.stderr);
    Ok(())
}

fn the_gate_heeds_its_limit_the_noise_and_the_least_share() -> Result<()> {
    let before = "main;a 4000\nmain;b 3000\nmain;c 3000\n";
    let slower = "main;a 9600\nmain;b 6000\nmain;c 6000\n";
    let small_newcomer = "main;a 4000\nmain;b 3000\nmain;c 3000\nmain;d 60\n";
    for (after, options, status) in [
        (slower, &[][..], 0),
        (slower, &["--fail-above", "19%"], 1),
        (slower, &["--fail-above", "21"], 0),
        (slower, &["--fail-above", "0", "--ignore", "^a$"], 0),
        (small_newcomer, &["--fail-above", "50"], 0),
        (small_newcomer, &["--fail-above", "50", "--min-percent", "0.5"], 1),
    ] {
        let outcome = diff_folded(before, after, options)?;
        ensure!(outcome.status == status, "{options:?}: {outcome:?}");
    }
    let outcome = diff_folded(before, slower, &[])?;
    ensure!(["a", "b", "c"].map(|name| outcome.change(name)) == ["+20%", "~", "~"].map(Some), "{}", outcome.table);

    let few = diff_folded("a 40\nb 30\nc 30\n", "a 48\nb 30\nc 30\n", &["--fail-above", "10"])?;
    ensure!(few.status == 0 && few.stderr.contains("goes unseen"), "{few:?}");
    Ok(())
}

fn folders_of_runs_allow_for_a_function_that_varies() -> Result<()> {
    let (before, after) = (TempDir::new()?, TempDir::new()?);
    let empty = diff(before.path(), after.path(), &[])?;
    ensure!(empty.status == 2 && empty.stderr.contains("one for each run"), "{empty:?}");
    fs::write(before.path().join(".hidden"), "no profile")?;
    for (folder, counts) in [(&before, [300, 900, 400]), (&after, [1100, 400, 900])] {
        for (run, count) in counts.iter().enumerate() {
            fs::write(folder.path().join(run.to_string()), format!("fickle {count}\ng 4000\nh 4000\n"))?;
        }
    }
    let single = diff(&before.path().join("0"), &after.path().join("0"), &["--fail-above", "10"])?;
    ensure!(single.status == 1 && single.stderr.contains("several runs"), "{single:?}");
    let several = diff(before.path(), after.path(), &["--fail-above", "10"])?;
    ensure!(several.status == 0 && several.table.contains("samples: 25600, in 3 runs"), "{several:?}");
    Ok(())
}

fn a_capture_is_no_different_from_its_own_profile_in_any_format() -> Result<()> {
    let (dir, capture) = (TempDir::new()?, Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/v1-x86_64.slices"));
    for name in ["profile.pb.gz", "profile.folded"] {
        let profile = dir.path().join(name);
        run(profiler::command().arg("report").arg(&capture).arg("-o").arg(&profile))?.success()?;
        for (before, after) in [(&capture, &profile), (&profile, &capture)] {
            let outcome = diff(before, after, &["--fail-above", "0"])?;
            ensure!(outcome.status == 0 && outcome.change("leaf") == Some("~"), "{}{}", outcome.table, outcome.stderr);
        }
    }
    Ok(())
}

fn a_flame_graph_is_written_beside_the_table_even_when_the_gate_fails() -> Result<()> {
    let dir = TempDir::new()?;
    let graph = dir.path().join("diff.svg");
    let options = ["--fail-above", "10", "-o", graph.to_str().context("the path is not text")?];
    let outcome = diff_folded("main;kept 900\nmain;dropped 100\n", "main;kept 900\nmain;added 300\n", &options)?;
    let changes = ["kept", "dropped", "added"].map(|name| outcome.change(name));
    ensure!(outcome.status == 1 && changes == ["~", "gone", "new"].map(Some), "{}", outcome.table);
    let svg = fs::read_to_string(graph)?;
    ensure!(["<svg", "kept", "added"].iter().all(|text| svg.contains(text)), "{svg}");
    Ok(())
}

fn errors_have_a_status_of_their_own() -> Result<()> {
    for (after, options, cause) in [
        ("not a profile", &[][..], "is not a capture"),
        ("main 0\n", &[], "no samples to compare"),
        ("main 5\n", &["--focus", "absent"], "no function matches `absent`"),
        ("main 5\n", &["--column", "off-cpu"], "off-cpu"),
        ("main 5\n", &["-o", "diff.png"], ".svg"),
        ("main 5\n", &["--min-percent", "nan"], "expected a percentage"),
    ] {
        let outcome = diff_folded("main 5\n", after, &[options, &["--fail-above", "5"]].concat())?;
        ensure!(outcome.status == 2 && outcome.stderr.contains(cause) && outcome.table.is_empty(), "{outcome:?}");
    }
    Ok(())
}
