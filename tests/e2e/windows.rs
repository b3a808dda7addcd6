//! `--from` and `--to` take the part of each wait that lies between them.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use stackslice_tests::harness::Need::{Host, Privileges, Program};
use stackslice_tests::harness::Test;
use stackslice_tests::process::Process;
use stackslice_tests::synthetic::PerfPipe;
use stackslice_tests::target::Target;
use stackslice_tests::{offline, profiler, programs, test};
use tempfile::TempDir;

use crate::browser::{read_firefox, report};

pub fn tests() -> Vec<Test> {
    vec![
        test!(threads_that_stay_blocked_fill_each_window_of_a_capture, Privileges, Host, Program("waiter")),
        test!(perfs_waits_are_clipped_and_its_sums_are_left_out, Host),
    ]
}

const MILLISECOND: u64 = 1_000_000;

/// The nanoseconds in each event's column, and the summary.
fn waited(input: &Path, window: &[&str]) -> Result<(Vec<u64>, String)> {
    let (profile, said) = offline::report(input, window)?;
    let sum = |column: usize| profile.samples.iter().map(|sample| sample.values[column]).sum();
    Ok(((1..profile.sample_types.len()).map(sum).collect(), said))
}

/// The times and weights of the first track in the Firefox Profiler, in milliseconds.
fn timeline(input: &Path, window: &[&str]) -> Result<[Vec<f64>; 2]> {
    let output = input.with_extension("json.gz");
    report(input, &output, window)?;
    let mut file = read_firefox(&output)?;
    let mut column = |name| serde_json::from_value(file["threads"][0]["samples"][name].take());
    Ok([column("time")?, column("weight")?])
}

fn threads_that_stay_blocked_fill_each_window_of_a_capture() -> Result<()> {
    let target = Target::start(&mut programs::command("waiter")?)?;
    target.wait_until_asleep()?;
    let dir = TempDir::new()?;
    let capture = dir.path().join("waits.slices");
    let mut record = profiler::command();
    record.args(["-e", "off-cpu", "-e", "wall", "-d", "1s", "--pid", &target.pid().to_string(), "-o"]).arg(&capture);
    Process::spawn(&mut record)?.finish()?.success()?;

    // How long sampling takes to start is up to the machine, so the window is placed by the waits' own times.
    let events = offline::inspect("events", &capture, &[])?;
    let ends = events.iter().filter(|event| event["event"] == "off-cpu").filter_map(|event| event["time"].as_u64());
    let end = ends.min().context("no wait")? / MILLISECOND;
    let [from, to] = [end - 400, end - 100].map(|time| format!("{time}ms"));
    let (middle, _) = waited(&capture, &["--from", &from, "--to", &to])?;
    ensure!(middle == [2 * 300 * MILLISECOND; 2], "{middle:?}");

    let (first, _) = waited(&capture, &["--to", &from])?;
    let (last, _) = waited(&capture, &["--from", &to])?;
    let (whole, _) = waited(&capture, &[])?;
    let adds_up = (0..2).all(|column| first[column] + middle[column] + last[column] == whole[column]);
    ensure!(adds_up, "{first:?}, {middle:?} and {last:?} are not {whole:?}");
    Ok(())
}

fn perfs_waits_are_clipped_and_its_sums_are_left_out() -> Result<()> {
    // The recording begins at 1 s on perf's clock. From then, the long wait lasts from 100 ms to 3100 ms.
    let mut pipe = PerfPipe::of_waits();
    pipe.wait(1, Some(1000 * MILLISECOND), 5 * MILLISECOND);
    pipe.wait(1, Some(4100 * MILLISECOND), 3000 * MILLISECOND);
    pipe.wait(1, None, 70 * MILLISECOND);
    let dir = TempDir::new()?;
    let input = dir.path().join("perf.data");
    fs::write(&input, pipe.0)?;

    for (window, milliseconds) in
        [(&[][..], 3075), (&["--to", "1"], 905), (&["--from", "1", "--to", "2"], 1000), (&["--from", "2"], 1100)]
    {
        let (waited, said) = waited(&input, window)?;
        ensure!(waited == [milliseconds * MILLISECOND], "{window:?}: {waited:?}");
        ensure!(said.contains("70.0 ms of its waits are sums") != window.is_empty(), "{window:?}: {said}");
    }

    let [times, weights] = timeline(&input, &["--from", "1", "--to", "2"])?;
    ensure!(times == Vec::from_iter((1..=1000).map(f64::from)) && weights == [1.0; 1000], "{times:?} {weights:?}");
    Ok(())
}
