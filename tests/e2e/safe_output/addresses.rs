//! No profile holds a true run-time address, and `pprof` can use the moved ones.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use stackslice_tests::harness::Need::{Host, Privileges, Program, Tool};
use stackslice_tests::harness::Test;
use stackslice_tests::offline::report;
use stackslice_tests::process::run;
use stackslice_tests::profile::{Frame, Profile};
use stackslice_tests::profiler::{Recorder, wrapped};
use stackslice_tests::{programs, test};
use tempfile::TempDir;

use super::{prepare, stackslice};

/// Far below where the kernel puts itself, or anything of a position-independent program.
const PACKED: u64 = 1 << 32;

/// Runs two copies of a function from anonymous memory. Its perf map names the first as the JVM names a lambda.
const COMPILER: &str = r#"
#include <string.h>
#include <sys/mman.h>
#include "pace.h"
FRAME void spin(void) { BURN(); }
int main(void) {
    char *code = mmap(0, 8192, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), path[64];
    memcpy(code, spin, 64);
    memcpy(code + 4096, spin, 64);
    __builtin___clear_cache(code, code + 8192);
    sprintf(path, "/tmp/perf-%d.map", getpid());
    FILE *map = fopen(path, "w");
    fprintf(map, "%lx 40 Main$$Lambda/0x%016lx.run\n", (long)code, (long)code);
    fclose(map);
    printf("%s %lx", path, (long)code >> 16);
    while (running()) ((void (*)(void))code)(), ((void (*)(void))code + 4096)();
}
"#;

pub fn tests() -> Vec<Test> {
    let usable = |program| {
        let name = format!("safe_output::addresses::pprof_symbolises_and_disassembles::{program}");
        Test::new(name, &[Privileges, Tool("go"), Program(program)], move || pprof_can_use_it(program))
    };
    vec![
        test!(neither_the_kernel_nor_a_process_is_given_away, Privileges, Host, Program("system-call")),
        test!(no_name_of_compiled_code_holds_its_address, Privileges, Tool("gcc"), Program("chain")),
        test!(merged_profiles_share_their_mappings, Privileges, Host, Program("system-call")),
        test!(report_moves_the_addresses_of_an_earlier_versions_profile, Host),
        test!(report_hides_the_addresses_in_other_tools_names, Host),
        usable("chain"),
        usable("chain-non-pie"),
    ]
}

fn ensure_moved(profile: &Profile) -> Result<()> {
    let frames = profile.samples.iter().flat_map(|sample| sample.user.iter().chain(&sample.kernel));
    let bounds = profile.mappings.iter().flat_map(|mapping| [mapping.start, mapping.limit, mapping.file_offset]);
    let highest = frames.map(|frame| frame.address).chain(bounds).max().context("the profile is empty")?;
    ensure!(highest < PACKED, "it holds {highest:#x}");
    Ok(())
}

fn neither_the_kernel_nor_a_process_is_given_away() -> Result<()> {
    let profile = Recorder::new()?.launch(programs::command("system-call")?.env("PACE_MS", "200"))?.profile;
    ensure!(profile.count(|sample| !sample.kernel.is_empty()) > 0, "no kernel frame");
    ensure_moved(&profile)
}

fn no_name_of_compiled_code_holds_its_address() -> Result<()> {
    let dir = TempDir::new()?;
    fs::write(dir.path().join("compiler.c"), COMPILER)?;
    prepare(dir.path(), r#"gcc -O1 -fPIE -pie -I "$2" compiler.c -o compiler"#)?;
    let recording =
        Recorder::new()?.launch(programs::command_at(&dir.path().join("compiler")).env("PACE_MS", "300"))?;
    let (perf_map, address) = recording.stdout.split_once(' ').context("it printed no address")?;
    fs::remove_file(perf_map)?;
    let folded = run(stackslice(dir.path(), "report --format folded").arg(recording.path()))?.success()?.stdout_text();
    ensure!(folded.contains("Main$$Lambda/0x") && folded.contains("anon+0x10"), "{folded}");
    ensure!(!folded.contains(address), "{address} is in:\n{folded}");
    ensure_moved(&recording.profile)
}

fn report_moves_the_addresses_of_an_earlier_versions_profile() -> Result<()> {
    let stored = Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/agent-v1/profiles");
    let stored = stored.join("stackslice-20261229T115202.043Z.pb.gz");
    ensure!(ensure_moved(&Profile::parse(&fs::read(&stored)?)?).is_err(), "the input has no true address");
    ensure_moved(&report(&stored, &[])?.0)
}

fn report_hides_the_addresses_in_other_tools_names() -> Result<()> {
    let dir = TempDir::new()?;
    let stacks = "a;0x7f3c84001a2b 1\nb;0x7f3c84002a2b 2\nc;Main$$Lambda/0x00007f3c84002a00.run 3\n\
                  d;[unknown <7f3c84001a2b>] 4\ne;libc.so.6+0x2a1c9 5\n";
    fs::write(dir.path().join("in.folded"), stacks)?;
    let folded = run(&mut stackslice(dir.path(), "report in.folded --format folded"))?.success()?.stdout_text();
    let expected = "a;0x000000000a2b 1\nb;0x000000001a2b 2\nc;Main$$Lambda/0x0000000000001a00.run 3\n\
                    d;[unknown <000000000a2b>] 4\ne;libc.so.6+0x2a1c9 5\n";
    ensure!(folded == expected, "{folded}");
    Ok(())
}

/// The second run goes through a shell, so that the same files are moved to other places.
fn merged_profiles_share_their_mappings() -> Result<()> {
    let mut program = programs::command("system-call")?;
    program.env("PACE_MS", "100");
    let busy_shell = ["sh", "-c", r#"i=0; while [ $i -lt 20000 ]; do i=$((i + 1)); done; exec "$0""#];
    let first = Recorder::new()?.launch(&program)?;
    let second = Recorder::new()?.launch(&wrapped(&busy_shell, &program))?;
    let (merged, _) = report(&first.path(), &[&second.path().to_string_lossy()])?;
    ensure!(merged.total() == first.profile.total() + second.profile.total());
    let mut files: Vec<_> = merged.mappings.iter().map(|mapping| (&mapping.path, mapping.file_offset)).collect();
    files.sort();
    ensure!(files.windows(2).all(|pair| pair[0] != pair[1]), "{files:?}");
    let places = |profiles: &[&Profile]| -> BTreeSet<_> {
        let frames = profiles.iter().flat_map(|profile| &profile.samples).flat_map(|sample| &sample.user);
        let offset = |frame: &Arc<Frame>| {
            let mapping = frame.mapping.as_ref()?;
            Some((mapping.path.to_string(), frame.address - mapping.start + mapping.file_offset))
        };
        frames.filter_map(offset).collect()
    };
    ensure!(places(&[&merged]) == places(&[&first.profile, &second.profile]));
    ensure_moved(&merged)
}

fn pprof_can_use_it(program: &str) -> Result<()> {
    let recorder = Recorder::new()?.args(["--symbols", "none"]);
    let recording = recorder.launch(programs::command(program)?.env("PACE_MS", "200"))?;
    let main = &recording.profile.mappings[0];
    ensure!(main.start == 4096, "{main:?} was not moved");
    let pprof = |view: &str| -> Result<String> {
        let arguments = ["tool", "pprof", "-symbolize=local", "-sample_index=samples", view];
        Ok(run(Command::new("go").args(arguments).arg(recording.path()))?.success()?.stdout_text())
    };
    let top = pprof("-top")?;
    let hottest = top.lines().skip_while(|line| !line.contains("flat%")).nth(1).unwrap_or_default();
    ensure!(hottest.ends_with(" leaf"), "{top}");

    let mut by_address = BTreeMap::<u64, u64>::new();
    for sample in recording.profile.samples.iter().filter(|sample| sample.kernel.is_empty()) {
        *by_address.entry(sample.user.last().map_or(0, |frame| frame.address)).or_default() += sample.count();
    }
    let (address, count) = by_address.into_iter().max_by_key(|&(_, count)| count).context("no samples")?;
    let listing = pprof("-disasm=leaf")?;
    let is_hottest = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [own, _, at, _, ..] => own == count.to_string() && at.ends_with(&format!("{:03x}:", address % 4096)),
        _ => false,
    };
    ensure!(listing.lines().any(is_hottest), "no instruction has the {count} samples at {address:#x}:\n{listing}");
    Ok(())
}
