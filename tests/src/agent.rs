//! Runs the agent, speaks HTTP to it, and reads the profiles that it writes.

mod held;

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
pub use held::Held;
use tempfile::TempDir;

use crate::cgroup::Cgroup;
use crate::process::{Finished, Process, wait_until};
use crate::profile::Profile;
use crate::{machine, profiler};

pub struct Agent {
    pub process: Process,
    /// On loopback.
    pub address: String,
    output: TempDir,
}

/// The agent on a cgroup, at the rate of the tests.
pub fn command(cgroup: &Cgroup) -> Command {
    let mut command = profiler::command();
    command.args(["agent", "-F", &machine::rate().to_string(), "--cgroup"]).arg(&cgroup.0);
    command
}

impl Agent {
    /// Gives it a port and a directory of its own, and returns once it samples.
    pub fn start(command: &mut Command) -> Result<Self> {
        let output = TempDir::new()?;
        command.env("STACKSLICE_LISTEN", "127.0.0.1:0").env("STACKSLICE_OUTPUT_DIR", output.path());
        let mut process = Process::spawn(command)?;
        process.wait_for("listening on")?;
        let address = wait_until("the agent's address", || {
            let stderr = process.stderr()?;
            let line = stderr.split_once("listening on http://").and_then(|(_, rest)| rest.split_once('\n'));
            Ok(line.map(|(address, _)| address.to_owned()))
        })?;
        Ok(Self { process, address, output })
    }

    /// Sends a request, whose answer [`answer`] reads. Each of `headers` ends in CR LF.
    pub fn ask(&self, path: &str, headers: &str) -> Result<TcpStream> {
        let mut stream = TcpStream::connect(&self.address)?;
        stream.set_read_timeout(Some(Duration::from_secs(120)))?;
        stream.write_all(format!("GET {path} HTTP/1.0\r\n{headers}\r\n").as_bytes())?;
        Ok(stream)
    }

    pub fn get(&self, path: &str) -> Result<(u16, Vec<u8>)> {
        answer(self.ask(path, "")?)
    }

    /// The sum of the series whose lines begin with `series`.
    pub fn metric(&self, series: &str) -> Result<f64> {
        let text = String::from_utf8(self.get("/metrics")?.1)?;
        let lines = text.lines().filter(|line| line.starts_with(series));
        lines.map(|line| Ok(line.rsplit_once(' ').context("no value")?.1.parse::<f64>()?)).sum()
    }

    pub fn wait_for_metric(&self, series: &str, wanted: impl Fn(f64) -> bool) -> Result<()> {
        wait_until(series, || Ok(wanted(self.metric(series)?).then_some(())))
            .with_context(|| self.process.stderr().unwrap_or_default())
    }

    /// Ends it with SIGTERM, and returns its log.
    pub fn stop(mut self) -> Result<String> {
        self.process.signal(libc::SIGTERM)?;
        Ok(self.process.finish()?.success()?.stderr)
    }

    /// Ends it with SIGTERM, and returns its intervals in order.
    pub fn terminate(mut self) -> Result<Vec<Profile>> {
        self.process.signal(libc::SIGTERM)?;
        let (ended, intervals) = self.finish()?;
        ended.success().map(|_| intervals)
    }

    /// Waits for its end.
    pub fn finish(self) -> Result<(Finished, Vec<Profile>)> {
        let ended = self.process.finish()?;
        let mut paths: Vec<_> = fs::read_dir(&self.output)?.flatten().map(|entry| entry.path()).collect();
        paths.retain(|path| path.extension().is_some_and(|extension| extension == "gz"));
        paths.sort();
        ensure!(!paths.is_empty(), "the agent wrote no profile:\n{}", ended.stderr);
        Ok((ended, paths.iter().map(|path| Profile::parse(&fs::read(path)?)).collect::<Result<_>>()?))
    }

    /// Ends it, and returns the samples of all its intervals as one profile.
    pub fn all_samples(self) -> Result<Profile> {
        joined(self.terminate()?)
    }
}

/// The samples of all the intervals, as one profile.
pub fn joined(intervals: Vec<Profile>) -> Result<Profile> {
    let joined = intervals.into_iter().reduce(|mut all, next| {
        all.samples.extend(next.samples);
        all
    });
    joined.context("no profile")
}

/// Kills an agent that has finished an interval, and has another start and stop in its place. Returns what the first
/// held in the kernel, and the files other than profiles that are left in `dir`, where both had to put all of theirs.
pub fn kill_and_restart(command: impl Fn() -> Command, dir: &Path) -> Result<(Held, Vec<String>)> {
    fs::create_dir_all(dir)?;
    let start = || Agent::start(command().env("TMPDIR", dir).env("HOME", dir).arg("--output-dir").arg(dir));
    let mut first = start()?;
    first.wait_for_metric("stackslice_export_delivered_bytes_total", |bytes| bytes > 0.0)?;
    let held = Held::by(first.process.pid())?;
    let alive = held.remaining()?;
    let has = |kind| alive.iter().any(|object| object.starts_with(kind));
    ensure!(has("prog_id") && has("map_id"), "the agent seems to hold only {alive:?}");
    first.process.signal(libc::SIGKILL)?;
    first.process.finish()?;
    // As if the blow had fallen in the middle of a write.
    fs::write(dir.join(".stackslice-draft"), "half")?;
    start()?.stop()?;
    let names = fs::read_dir(dir)?.flatten().map(|entry| entry.file_name().to_string_lossy().into_owned());
    Ok((held, names.filter(|name| !name.ends_with(".pb.gz")).collect()))
}

/// The status and the body.
pub fn answer(mut stream: TcpStream) -> Result<(u16, Vec<u8>)> {
    let mut bytes = Vec::new();
    stream.read_to_end(&mut bytes)?;
    let head = bytes.windows(4).position(|four| four == b"\r\n\r\n").context("no HTTP answer")?;
    let status = str::from_utf8(&bytes[..head])?.split(' ').nth(1).context("no status")?.parse()?;
    Ok((status, bytes.split_off(head + 4)))
}

/// Fails unless the samples whose label `key` is `value` exist, and all have the `expected` labels.
pub fn check_labels(profile: &Profile, (key, value): (&str, &str), expected: &[(&str, &str)]) -> Result<()> {
    let chosen: Vec<_> = profile.samples.iter().filter(|sample| sample.label(key) == value).collect();
    ensure!(!chosen.is_empty(), "no sample of {} has {key}={value}", profile.total());
    for sample in chosen {
        let is_right = expected.iter().all(|&(key, value)| sample.label(key) == value);
        ensure!(is_right, "expected {expected:?} in {:?}", sample.labels);
    }
    Ok(())
}
