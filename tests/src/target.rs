//! A small program held just before and just after its work, so that a recording covers that work and nothing else.
//! `programs/pace.h` is the other side.

use std::process::Command;

use anyhow::Result;

use crate::process::Process;

pub struct Target {
    pub process: Process,
}

impl Target {
    /// Starts the program and waits until it has set itself up.
    pub fn start(command: &mut Command) -> Result<Self> {
        let mut process = Process::spawn(command.env("PACE_GATED", "1"))?;
        process.wait_for("ready\n")?;
        Ok(Self { process })
    }

    pub fn pid(&self) -> u32 {
        self.process.pid()
    }

    /// Lets it work, and waits until it has done. It stays alive.
    pub fn work(&mut self) -> Result<()> {
        self.process.send("\n")?;
        self.process.wait_for("done\n")
    }
}
