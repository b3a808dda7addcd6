//! Keeps what a test binary says of its failures, so that the end of a long run can say it again.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

/// How much of each failed test's message is kept.
const LINES: usize = 8;
const COLUMNS: usize = 400;

#[derive(Default)]
pub struct Failures {
    pub text: String,
    lines_left: usize,
}

impl Failures {
    /// Takes the next line of a test binary's output.
    pub fn note(&mut self, line: &str) {
        if line.starts_with("---- ") {
            self.lines_left = LINES;
        } else if line == "failures:" {
            self.lines_left = 0;
        }
        if self.lines_left > 0 && !line.is_empty() {
            self.lines_left -= 1;
            self.text += &format!("\n    {line:.COLUMNS$}");
        }
    }
}

/// Runs a test binary. Its output is passed on, and the error holds its failures.
pub fn run_tests(command: impl Into<Command>) -> Result<()> {
    let mut tests = command.into().stdout(Stdio::piped()).spawn()?;
    let mut failures = Failures::default();
    for line in BufReader::new(tests.stdout.take().context("no output")?).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).into_owned();
        println!("{line}");
        failures.note(&line);
    }
    let status = tests.wait()?;
    ensure!(status.success(), "{status}{}", failures.text);
    Ok(())
}
