//! A uprobe counts each call of its function once, whatever the compiler made of that call.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use stackslice_tests::harness::Need::{Arch, Privileges, Tool};
use stackslice_tests::harness::Test;
use stackslice_tests::machine::Arch::X86_64;
use stackslice_tests::process::{run, shell};
use stackslice_tests::profiler::{Recorder, Recording};
use stackslice_tests::test;
use tempfile::TempDir;

pub fn tests() -> Vec<Test> {
    vec![
        test!(inlined_unrolled_split_and_cloned_calls_count_once, Privileges, Tool("gcc")),
        test!(inlined_calls_are_found_in_debug_files_and_split_units, Privileges, Tool("gcc"), Tool("objcopy")),
        test!(many_places_are_probed_in_a_process_alone, Privileges, Tool("gcc")),
        test!(a_place_that_the_kernel_refuses_is_named_and_spoils_no_other, Privileges, Tool("gcc"), Arch(X86_64)),
        test!(inlined_calls_are_found_by_their_cpp_names, Privileges, Tool("g++")),
    ]
}

/// Runs a script in a new folder. `$CC` compiles `inlined_calls.c`.
fn build(script: &str) -> Result<TempDir> {
    let dir = TempDir::new()?;
    let programs = Path::new(env!("CARGO_MANIFEST_DIR")).join("programs");
    let script = format!(r#"cp "$1"/inlined_calls.c "$1"/pace.h .; CC="gcc -O2 -g inlined_calls.c"; {script}"#);
    run(shell(&script, &[&programs]).current_dir(&dir))?.success()?;
    Ok(dir)
}

/// Records the folder's `a.out`, with a uprobe on each function.
fn ensure_calls(dir: &TempDir, options: &[&str], expected: &[(&str, u64)]) -> Result<Recording> {
    let program = dir.path().join("a.out");
    let events = expected.iter().map(|(function, _)| format!("--event=uprobe:{}:{function}", program.display()));
    let recording = Recorder::new()?.args(options).args(events).attach(&mut Command::new(&program))?;
    let calls = |column: usize| recording.profile.samples.iter().map(|sample| sample.values[column]).sum();
    let found: Vec<(&str, u64)> = expected.iter().zip(1..).map(|(&(name, _), column)| (name, calls(column))).collect();
    ensure!(found == expected, "{found:?}\n{}", recording.stderr);
    Ok(recording)
}

fn inlined_unrolled_split_and_cloned_calls_count_once() -> Result<()> {
    let expected = [
        ("mostly", 1010),
        ("unrolled", 1000),
        ("doubled", 200),
        ("rejoined", 200),
        ("split", 110),
        ("cloned", 50),
        ("from_macro", 40),
        ("recursive", 21),
    ];
    let recording = ensure_calls(&build("$CC")?, &[], &expected)?;
    ensure!(recording.stats.complete == recording.stats.taken, "{}", recording.stats.json);
    Ok(())
}

fn inlined_calls_are_found_in_debug_files_and_split_units() -> Result<()> {
    let strip = "$CC; objcopy --only-keep-debug a.out a.debug; objcopy -S --add-gnu-debuglink=a.debug a.out";
    for script in [strip, "$CC -gsplit-dwarf"] {
        ensure_calls(&build(script)?, &[], &[("mostly", 1010), ("unrolled", 1000)])?;
    }
    Ok(())
}

fn many_places_are_probed_in_a_process_alone() -> Result<()> {
    ensure_calls(&build("$CC")?, &["--no-children"], &[("unrolled", 1000), ("mostly", 1010)]).map(drop)
}

fn a_place_that_the_kernel_refuses_is_named_and_spoils_no_other() -> Result<()> {
    let said = ensure_calls(&build("$CC")?, &[], &[("locked", 30)])?.stderr;
    ensure!(said.contains("cannot probe the instruction at 1 of their 2 places"), "{said}");
    Ok(())
}

/// GCC gives a static function no linkage name in DWARF, and all instances of a template the same position.
fn inlined_calls_are_found_by_their_cpp_names() -> Result<()> {
    let source = r#"#include <unistd.h>
        volatile int sink;
        namespace one { static void put(int i) { sink = i; } }
        namespace two { static void put(int i) { sink = i + 1; } }
        struct Box { template <class T> void put(T i) { sink = i; } };
        void (*volatile pointer)(int) = one::put;
        int main() {
            char line;
            if (write(1, "ready\n", 6) < 0 || read(0, &line, 1) < 0) return 1;
            for (int i = 0; i < 100; i++) one::put(i), two::put(i), Box().put(i), Box().put(char(i));
            pointer(1);
            return write(1, "done\n", 5) < 0 || read(0, &line, 1) < 0;
        }"#;
    let dir = TempDir::new()?;
    fs::write(dir.path().join("a.cpp"), source)?;
    run(Command::new("g++").args(["-O2", "-g", "a.cpp"]).current_dir(&dir))?.success()?;
    ensure_calls(&dir, &[], &[("one::put", 101), ("void Box::put<int>", 100)]).map(drop)
}
