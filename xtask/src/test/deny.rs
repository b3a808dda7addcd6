//! Checks the dependencies against `deny.toml`. Advisories are left out, as they need more than the registry.

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::setup::Tool;

const CARGO_DENY: Tool = Tool::Conda { folder: "cargo-deny", command: "cargo-deny", package: "cargo-deny=0.19" };

pub fn check(sh: &Shell) -> Result<()> {
    let deny = CARGO_DENY.command(sh)?;
    Ok(cmd!(sh, "{deny} --locked --workspace check licenses bans sources").run()?)
}
