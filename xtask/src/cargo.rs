//! Runs cargo so that builds share their dependencies, and finds what it built.

use std::env;
use std::path::PathBuf;

use anyhow::{Context, Result};
use stackslice_tests::machine::Arch;
use xshell::{Cmd, Shell, cmd};

/// Cargo unifies features over the packages that it is given, so every test build names the same ones. This program
/// is not among them, as it would be replaced while it runs.
pub const TESTED_PACKAGES: [&str; 2] = ["--package=stackslice", "--package=stackslice-tests"];

pub struct Executable {
    pub name: String,
    pub path: PathBuf,
    /// The folder of its package.
    pub folder: PathBuf,
    pub is_test: bool,
}

pub struct Built(pub Vec<Executable>);

impl Built {
    /// Runs a command such as `cargo build`.
    pub fn by(cargo: Cmd<'_>) -> Result<Self> {
        let mut executables = Vec::new();
        for line in cargo.arg("--message-format=json-render-diagnostics").read()?.lines() {
            let message: serde_json::Value = serde_json::from_str(line)?;
            let texts = [&message["target"]["name"], &message["executable"], &message["manifest_path"]];
            if let [Some(name), Some(path), Some(manifest)] = texts.map(|value| value.as_str()) {
                executables.push(Executable {
                    name: name.to_owned(),
                    path: path.into(),
                    folder: manifest.trim_end_matches("Cargo.toml").into(),
                    is_test: message["profile"]["test"] == true,
                });
            }
        }
        Ok(Self(executables))
    }

    pub fn path(&self, name: &str) -> Result<PathBuf> {
        let found = self.0.iter().find(|executable| executable.name == name);
        Ok(found.with_context(|| format!("cargo built no {name}"))?.path.clone())
    }
}

/// Builds the profiler as users get it.
pub fn release_profiler(sh: &Shell) -> Result<PathBuf> {
    Built::by(cmd!(sh, "cargo build --release --package stackslice"))?.path("stackslice")
}

/// Builds `stackslice` and `e2e`.
pub fn end_to_end_build(sh: &Shell) -> Cmd<'_> {
    cmd!(sh, "cargo build --bin stackslice --test e2e").args(TESTED_PACKAGES)
}

/// Builds the profiler as the tests run it.
pub fn tested_profiler(sh: &Shell) -> Result<PathBuf> {
    Built::by(end_to_end_build(sh))?.path("stackslice")
}

/// Makes a build static, with musl.
pub fn statically(build: Cmd<'_>, arch: Arch) -> Cmd<'_> {
    let arch = arch.name();
    let target = format!("{arch}-unknown-linux-musl");
    // Rust brings musl and a linker for any target. The little C among our dependencies needs only a compiler.
    build
        .args(["--target", &target, "--config", &format!("target.{target}.linker='rust-lld'")])
        .env(format!("CC_{}", target.replace('-', "_")), format!("{arch}-linux-gnu-gcc"))
}

/// Removes what `cargo run` says of this package from the environment. Some build scripts watch these variables, and
/// would run again each time that a build alternates between xtask and plain cargo.
///
/// # Safety
///
/// No other thread may be running.
pub unsafe fn forget_own_package() {
    for (name, _) in env::vars_os() {
        if name.to_str().is_some_and(|name| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_")) {
            // SAFETY: the caller vouches that nothing else reads the environment.
            unsafe { env::remove_var(name) };
        }
    }
}
