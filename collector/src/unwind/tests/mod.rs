//! The unwinder against real programs, other unwinders, and tables and stacks built word by word.

mod built;
#[cfg(target_arch = "x86_64")]
mod independent;
mod scanning;
#[cfg(target_arch = "x86_64")]
mod stepping;
mod sve;
#[cfg(target_arch = "x86_64")]
mod tracee;

use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use super::Unwinder;
use crate::binary::{DebugSearch, Files};
use crate::event::MappedFile;

fn files() -> Arc<Files> {
    Arc::new(Files::new(DebugSearch::default()))
}

fn unwinder() -> Unwinder {
    Unwinder::new(files())
}

fn mapped(path: impl AsRef<Path>) -> Arc<MappedFile> {
    Arc::new(MappedFile { path: path.as_ref().into(), ..MappedFile::default() })
}

/// What a command that must succeed prints.
fn output_of(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).trim().to_owned()
}
