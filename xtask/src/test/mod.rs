//! All the checks, as steps that can be run alone.

mod deny;
mod install;
pub mod wheel;

use std::env;
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use xshell::{Shell, cmd};

use crate::cargo::{self, Built, TESTED_PACKAGES};
use crate::setup::{self, Lacks};
use crate::{dist, ebpf, fuzz, image, vm};

#[derive(clap::Args)]
pub struct Options {
    /// The steps to run [default: all]
    steps: Vec<Step>,
    /// Steps to leave out
    #[arg(long, value_delimiter = ',', value_name = "STEP")]
    skip: Vec<Step>,
    /// Passed to the test binaries: a filter on test names, say
    #[arg(last = true)]
    test_arguments: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Step {
    /// Install the compilers and readers that the tests use
    Setup,
    /// rustfmt
    Fmt,
    /// clippy, with warnings denied
    Clippy,
    /// ruff on all Python files, and mypy on those that are not tests
    Python,
    /// The licences and duplicate versions of dependencies
    Deny,
    /// The BPF programs pass rustfmt and clippy, and their objects are up to date
    Ebpf,
    /// Unit tests and documentation tests
    Unit,
    /// End-to-end tests on this kernel
    E2e,
    /// `cargo install` from the checkout, from git and from the package
    Install,
    /// The Python wheel builds, installs and passes its tests
    Wheel,
    /// The fuzz targets build
    Fuzz,
    /// End-to-end tests in the guest kernels
    Guests,
    /// The archives and Debian packages build, install and run
    Dist,
}

/// Runs every chosen step, whatever became of those before it.
pub fn run(sh: &Shell, options: &Options) -> Result<()> {
    let require_all = env::var_os("STACKSLICE_REQUIRE_ALL").is_some_and(|value| value == "1");
    sh.set_var("STACKSLICE_TOOLS", setup::conda());
    let steps = if options.steps.is_empty() { Step::value_variants() } else { &options.steps };
    let (mut summary, mut failed) = (Vec::new(), Vec::new());
    for step in steps.iter().filter(|step| !options.skip.contains(step)) {
        let name = format!("{step:?}").to_lowercase();
        eprintln!("\n== {name}");
        let start = Instant::now();
        let verdict = match step.run(sh, &options.test_arguments) {
            Ok(()) => "ok".to_owned(),
            Err(error) if error.is::<Lacks>() && !require_all => format!("ignored: {error}"),
            Err(error) => {
                failed.push(name.clone());
                format!("FAILED: {error:#}")
            }
        };
        let line = format!("{name:8}{:5} s  {verdict}", start.elapsed().as_secs());
        eprintln!("== {line}");
        summary.push(line);
    }
    eprintln!("\n{}", summary.join("\n"));
    ensure!(failed.is_empty(), "to run the failed steps again: cargo xtask test {}", failed.join(" "));
    Ok(())
}

impl Step {
    fn run(self, sh: &Shell, test_arguments: &[String]) -> Result<()> {
        match self {
            Self::Setup => setup::ensure(sh, setup::FOR_TESTS),
            Self::Fmt => Ok(cmd!(sh, "cargo fmt --all --check").run()?),
            Self::Clippy => {
                Ok(cmd!(sh, "cargo clippy --workspace --all-targets --all-features --locked -- -Dwarnings").run()?)
            }
            Self::Python => python(sh),
            Self::Ebpf => ebpf::build(sh, true).and(ebpf::lint(sh)),
            Self::Unit => unit(sh, test_arguments),
            Self::E2e => end_to_end(sh, test_arguments),
            Self::Install => install::check(sh),
            Self::Deny => deny::check(sh),
            Self::Wheel => wheel::check(sh),
            Self::Dist => dist::check(sh),
            Self::Fuzz => fuzz::check(sh),
            Self::Guests => vm::run(sh, &vm::Options::all(test_arguments)),
        }
    }
}

fn python(sh: &Shell) -> Result<()> {
    let listing = cmd!(sh, "git ls-files --cached --others --exclude-standard *.py *.pyi").read()?;
    let files: &[&str] = &listing.lines().filter(|file| sh.path_exists(file)).collect::<Vec<_>>();
    if !files.is_empty() {
        let ruff = setup::RUFF.command(sh)?;
        cmd!(sh, "{ruff} check --no-cache {files...}").run()?;
        cmd!(sh, "{ruff} format --no-cache --diff {files...}").run()?;
    }
    let source: Vec<_> = files.iter().filter(|file| !file.split('/').any(|folder| folder == "tests")).collect();
    if !source.is_empty() {
        let mypy = setup::MYPY.command(sh)?;
        cmd!(sh, "{mypy} --strict --cache-dir /dev/null {source...}").run()?;
    }
    Ok(())
}

fn unit(sh: &Shell, test_arguments: &[String]) -> Result<()> {
    // Cargo has no way to say "every test binary but one".
    let Built(mut binaries) = Built::by(cmd!(sh, "cargo test --no-run").args(TESTED_PACKAGES))?;
    binaries.extend(Built::by(cmd!(sh, "cargo test --no-run --package xtask"))?.0);
    let mut outcome = Ok(());
    for binary in binaries.iter().filter(|binary| binary.is_test && binary.name != "e2e") {
        let _in_package = sh.push_dir(&binary.folder);
        outcome = outcome.and(sh.cmd(&binary.path).arg("--quiet").args(test_arguments).run());
    }
    outcome.and(cmd!(sh, "cargo test --doc").args(TESTED_PACKAGES).arg("--").args(test_arguments).run())?;
    run_example(sh, &Built(binaries))
}

fn run_example(sh: &Shell, built: &Built) -> Result<()> {
    let output = sh.cmd(built.path("hottest")?).arg("tests/fixtures/v1-x86_64.slices").read()?;
    let is_right = output.contains(r#""child", "run", "_start"]"#) && output.contains(r#"nanoseconds in "leaf""#);
    ensure!(is_right, "the library's example printed:\n{output}");
    Ok(())
}

fn end_to_end(sh: &Shell, test_arguments: &[String]) -> Result<()> {
    let built = Built::by(cargo::end_to_end_build(sh))?;
    let tests = sh.cmd(built.path("e2e")?).env("STACKSLICE_BIN", built.path("stackslice")?);
    // Without one of these, the tests that need it say so themselves.
    let extras = [
        ("STACKSLICE_OTLP_PYTHON", setup::otlp_python(sh).map(|path| path.display().to_string())),
        ("STACKSLICE_IMAGE", image::for_tests(sh)),
    ];
    let tests = tests.envs(extras.into_iter().filter_map(|(name, made)| {
        made.inspect_err(|error| eprintln!("no {name}: {error:#}")).ok().map(|value| (name, value))
    }));
    // They count samples against CPU time, so none may take the processor from another.
    Ok(tests.arg("--test-threads=1").args(test_arguments).run()?)
}
