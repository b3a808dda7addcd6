//! The hard cases for an unwinder: each is a program, and the chains that it has by construction.

use std::process::Command;
use std::time::Duration;

use anyhow::Result;

use crate::chain::Expected;
use crate::programs;

#[derive(Debug)]
pub struct Case {
    pub name: &'static str,
    /// A row of [`programs::ALL`].
    pub program: &'static str,
    arguments: &'static [&'static str],
    /// What stackslice is given beyond its defaults.
    pub options: &'static [&'static str],
    pub expected: Expected,
}

impl Case {
    const fn new(name: &'static str, program: &'static str, expected: Expected) -> Self {
        Self { name, program, arguments: &[], options: &[], expected }
    }

    /// The program, set to use this much CPU time.
    pub fn command(&self, cpu_time: Duration) -> Result<Command> {
        let mut command = programs::command(self.program)?;
        command.args(self.arguments).env("PACE_MS", cpu_time.as_millis().to_string());
        Ok(command)
    }

    /// Whether a chain of user frames is right: root first, without inlined calls or a marker of truncation.
    pub fn judge(&self, names: &[impl AsRef<str>]) -> bool {
        self.expected.admits(names)
    }

    /// Whether the right result is a whole stack, so that other profilers can be held to it too.
    pub fn is_whole(&self) -> bool {
        self.expected.ends.iter().all(|end| end.starts_with("complete"))
    }
}

/// What `chain.c` does.
pub const CHAIN: Expected = Expected::chains(&["MAIN outer middle leaf"]);

pub const ALL: &[Case] =
    &[Case::new("no_frame_pointers", "chain", CHAIN), Case::new("static_executable", "chain-static", CHAIN)];
