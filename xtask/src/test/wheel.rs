use anyhow::{Result, bail};
use xshell::Shell;

pub fn check(_: &Shell) -> Result<()> {
    bail!("not written yet")
}
