use anyhow::{Result, bail};
use xshell::Shell;

#[derive(clap::Args)]
pub struct Options {}

pub fn run(_: &Shell, _: &Options) -> Result<()> {
    bail!("not written yet")
}
