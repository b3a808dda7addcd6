use anyhow::{Result, bail};

use crate::bench::Bench;
use crate::bench::report::Report;

pub fn run(_: &Bench<'_>, _: &mut Report) -> Result<()> {
    bail!("not written yet")
}
