//! A small program held just before and just after its work, so that a recording covers that work and nothing else.
//! `programs/pace.h` is the other side.

use std::fs;
use std::process::Command;

use anyhow::Result;

use crate::process::{Process, wait_until};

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

    /// Waits until it is blocked at the gate, and so uses no more CPU.
    pub fn wait_until_asleep(&self) -> Result<()> {
        let status = format!("/proc/{}/status", self.pid());
        wait_until("the target to sleep", || Ok(fs::read_to_string(&status)?.contains("State:\tS").then_some(())))
    }

    /// Lets it work, and waits until it has done. It stays alive.
    pub fn work(&mut self) -> Result<()> {
        self.process.send("\n")?;
        self.process.wait_for("done\n")
    }
}
