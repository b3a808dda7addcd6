//! The agent's files and pushes, through faults of the server, of the disk and of the agent itself.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use stackslice_tests::agent::Agent;
use stackslice_tests::harness::Need::{Privileges, Program, Tool};
use stackslice_tests::harness::Test;
use stackslice_tests::process::{Process, run, wait_until};
use stackslice_tests::profile::Profile;
use stackslice_tests::push_server::{PUSH_SERVER, PushServer};
use stackslice_tests::{profiler, programs, test};
use tempfile::TempDir;

const OUTLETS: [&str; 2] = ["pyroscope", "otlp"];

pub fn tests() -> Vec<Test> {
    vec![
        test!(pushes_get_past_errors_and_are_read_by_other_code, Privileges, PUSH_SERVER, Program("chain"), Tool("go")),
        test!(tls_needs_a_trusted_authority, Privileges, PUSH_SERVER, Program("chain"), Tool("openssl")),
        test!(a_full_disk_is_counted_and_stops_no_push, Privileges, PUSH_SERVER, Program("chain"), Tool("unshare")),
        test!(an_outage_and_a_kill_lose_no_finished_interval, Privileges, PUSH_SERVER, Program("chain")),
    ]
}

/// A light load, and a folder for the agents that profile it.
struct Scene {
    load: Process,
    dir: TempDir,
}

impl Scene {
    fn new() -> Result<Self> {
        let mut shell = Command::new("sh");
        shell.args(["-c", "while PACE_MS=50 $0; do sleep 0.3; done"]).arg(programs::path("chain")?);
        Ok(Self { load: Process::spawn(&mut shell)?, dir: TempDir::new()? })
    }

    fn command(&self, server: &PushServer) -> Command {
        let mut command = profiler::command();
        command.args("agent -v -F 199 --interval 1s --node here".split(' '));
        command.args(["--pid", &self.load.pid().to_string(), "--pyroscope", &server.url, "--otlp", &server.url]);
        command.arg("--output-dir").arg(self.dir.path()).env("NO_PROXY", "*");
        command
    }

    /// The number of samples in each file that has any, by its start.
    fn intervals(&self) -> Result<BTreeMap<String, u64>> {
        let mut totals = BTreeMap::new();
        for entry in fs::read_dir(&self.dir)? {
            let name = entry?.file_name().to_string_lossy().into_owned();
            if let Some(start) = name.strip_prefix("stackslice-").and_then(|rest| rest.strip_suffix(".pb.gz")) {
                totals.insert(start.into(), Profile::parse(&fs::read(self.dir.path().join(&name))?)?.total());
            }
        }
        totals.retain(|_, total| *total > 0);
        Ok(totals)
    }
}

fn wait_for_attempt(agent: &Agent, outlet: &str, result: &str) -> Result<()> {
    let series = format!("stackslice_export_attempts_total{{outlet=\"{outlet}\",result=\"{result}\"}} ");
    agent.wait_for_metric(&series, |count| count > 0.0)
}

/// Waits until the requests that got one of `answers` hold exactly the samples of each of `intervals`.
fn wait_for_all(server: &PushServer, outlet: &str, answers: &[&str], intervals: &BTreeMap<String, u64>) -> Result<()> {
    let mut pushed = BTreeMap::<String, u64>::new();
    let outcome = wait_until("every interval", || {
        pushed.clear();
        for profile in server.profiles(outlet, answers)? {
            let start = profile["start"].as_str().context("no start")?;
            *pushed.entry(start.into()).or_default() += profile["samples"].as_u64().context("no samples")?;
        }
        Ok(intervals.iter().all(|(start, total)| pushed.get(start) == Some(total)).then_some(()))
    });
    outcome.with_context(|| format!("{outlet} got {pushed:?} of {intervals:?}"))
}

fn pushes_get_past_errors_and_are_read_by_other_code() -> Result<()> {
    let (scene, mut server) = (Scene::new()?, PushServer::new(&["429", "200", "500", "200", "401", "200", "slow"])?);
    server.listen()?;
    let token_file = scene.dir.path().join("token");
    fs::write(&token_file, "s3cret-a\r\n")?;
    let mut command = scene.command(&server);
    command.args("--push-timeout 2s --tenant shop --pyroscope-user me --pyroscope-token-file".split(' '));
    let agent = Agent::start(command.arg(&token_file).env("STACKSLICE_OTLP_TOKEN", "s3cret-b"))?;
    for outlet in OUTLETS {
        ["429", "500", "401", "timeout"].iter().try_for_each(|result| wait_for_attempt(&agent, outlet, result))?;
    }
    let intervals = scene.intervals()?;
    wait_for_all(&server, "pyroscope", &["200"], &intervals)?;
    wait_for_all(&server, "otlp", &["200", "500", "401"], &intervals)?;
    let log = agent.stop()?;
    let basic = "bWU6czNjcmV0LWE=";
    ensure!(log.contains("answered 500") && !log.contains("s3cret") && !log.contains(basic), "{log}");

    let accepted = server.profiles("otlp", &["200"])?;
    let refused = server.profiles("otlp", &["500", "401"])?;
    ensure!(refused.iter().all(|profile| !accepted.contains(profile)), "OTLP forbids sending these again");
    for (outlet, authorization) in OUTLETS.into_iter().zip([&format!("Basic {basic}"), "Bearer s3cret-b"]) {
        let requests = server.requests(outlet)?;
        let headers = &requests[0]["headers"];
        ensure!(headers["authorization"] == authorization && headers["x-scope-orgid"] == "shop", "{headers}");
        let pause = requests[1]["time"].as_f64().zip(requests[0]["time"].as_f64()).map(|(then, first)| then - first);
        ensure!(pause >= Some(2.0), "came back after {pause:?} s, where Retry-After was 2");
    }

    let is_chain = |profile: &&serde_json::Value| {
        profile["stacks"].to_string().contains("\"leaf middle outer main ")
            && profile["labels"]["host.name"] == "here"
            && profile["labels"]["service.name"].is_string()
    };
    accepted.iter().find(is_chain).with_context(|| format!("no whole chain in {accepted:?}"))?;

    let mut series = server.profiles("pyroscope", &["200"])?;
    series.retain(|profile| profile["labels"]["process"] == "chain" && profile["labels"]["node"] == "here");
    let mut pprof = Command::new("go");
    pprof.args(["tool", "pprof", "-symbolize=none", "-traces"]);
    let traces = run(pprof.args(series.iter().filter_map(|profile| profile["path"].as_str())))?.success()?;
    let words = traces.stdout_text().split_whitespace().collect::<Vec<_>>().join(" ");
    ensure!(words.contains("Type: cpu") && words.contains(" leaf middle outer main "), "{words}");
    Ok(())
}

fn tls_needs_a_trusted_authority() -> Result<()> {
    let (scene, mut server) = (Scene::new()?, PushServer::with_tls()?);
    server.listen()?;
    let mut wary = Agent::start(&mut scene.command(&server))?;
    wary.process.wait_for("--ca-file")?;
    wary.stop()?;
    let intervals = scene.intervals()?;
    ensure!(!intervals.is_empty() && server.requests("pyroscope")?.is_empty() && server.requests("otlp")?.is_empty());

    let _trusting = Agent::start(scene.command(&server).arg("--ca-file").arg(server.ca_file()))?;
    OUTLETS.iter().try_for_each(|outlet| wait_for_all(&server, outlet, &["200"], &intervals))
}

fn a_full_disk_is_counted_and_stops_no_push() -> Result<()> {
    let (scene, mut server) = (Scene::new()?, PushServer::new(&[])?);
    server.listen()?;
    let mut command = Command::new("unshare");
    let fill = "mount -t tmpfs -o size=256k tmpfs $0 && { cat /dev/zero >$0/filler; exec \"$@\"; }";
    profiler::append_command(command.args(["-m", "sh", "-c", fill]).arg(scene.dir.path()), &scene.command(&server));
    let agent = Agent::start(&mut command)?;
    wait_for_attempt(&agent, "directory", "disk-error")?;
    for outlet in OUTLETS {
        wait_for_attempt(&agent, outlet, "disk-error")?;
        wait_for_attempt(&agent, outlet, "ok")?;
    }
    let disk = format!("/proc/{}/root{}", agent.process.pid(), scene.dir.path().display());
    fs::remove_file(Path::new(&disk).join("filler"))?;
    wait_for_attempt(&agent, "directory", "ok")
}

fn an_outage_and_a_kill_lose_no_finished_interval() -> Result<()> {
    let (scene, mut server) = (Scene::new()?, PushServer::new(&[])?);
    let mut first = Agent::start(&mut scene.command(&server))?;
    thread::sleep(Duration::from_secs(60));
    first.process.signal(libc::SIGKILL)?;
    first.process.finish()?;
    let second = Agent::start(&mut scene.command(&server))?;
    OUTLETS.iter().try_for_each(|outlet| wait_for_attempt(&second, outlet, "unreachable"))?;
    let intervals = scene.intervals()?;
    ensure!(intervals.len() >= 30, "sampling did not go on through the outage: {intervals:?}");

    server.listen()?;
    OUTLETS.iter().try_for_each(|outlet| wait_for_all(&server, outlet, &["200"], &intervals))?;
    second.stop()?;
    ensure!(!scene.dir.path().join(".stackslice-draft").exists());
    Ok(())
}
