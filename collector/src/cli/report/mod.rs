//! `stackslice report`: turns recordings and finished profiles into a view or any output format, without privileges.

mod filter;
mod permission;
mod read;
mod source_text;
mod views;

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};

use self::read::Totals;
pub use self::read::{ReadArgs, Reader};
use self::views::ViewArgs;
pub use self::views::percentage;
use super::output::{Kind, OutputArgs};
use super::summary::{self, Summary};
use crate::aggregate::Finished;
use crate::export::Format;
use crate::text::{amount, printable};
use crate::view::{percent, text};

#[derive(clap::Args)]
#[group(skip)]
#[command(mut_arg("output", |output| output.help("Where to write; - for standard output [default: that for text, else a file such as profile.svg]")))]
#[command(mut_arg("format", |format| format.help("The format [default: by the output's name, else a table]")))]
pub struct Args {
    /// Captures, perf.data, pprof or folded stacks; - for standard input. Several are added together
    #[arg(required = true, value_name = "INPUT")]
    inputs: Vec<PathBuf>,
    #[command(flatten)]
    views: ViewArgs,
    #[command(flatten)]
    read: ReadArgs,
    #[command(flatten)]
    output: OutputArgs,
}

pub fn run(args: Args) -> Result<u8> {
    args.read.check(&args.inputs)?;
    let output = args.output.check(Format::Table)?;
    let Kind::Profile(format) = output.kind else {
        bail!("only `stackslice record` writes captures; choose another format")
    };
    if let Some(flag) = args.views.flag() {
        ensure!(format == Format::Table, "{flag} applies only to a table; leave it out, or write to a .txt file");
    }
    for input in &args.inputs {
        ensure!(!output.replaces(input), "{} is both an input and an output; choose another path", input.display());
    }

    let (mut profile, totals) = Reader::new(&args.read, format)?.read_all(&args.inputs)?;
    let Totals { tally, frames, blame, counts, filtered_out, profiles, unchecked, owners } = totals;
    ensure!(profiles == 0 || output.stats.is_none(), "--stats needs captures or perf.data; leave it out");
    output.choose_column(&mut profile)?;
    let (rows, whole) = (profile.samples.len(), text::sum(&profile, profile.default_sample_type));
    args.read.filter.focus(&mut [&mut profile]);
    let is_narrowed = profile.samples.len() < rows;

    let mut finished = Finished { profile, tally, frames, blame };
    let mut is_kept = true;
    if args.views.flag().is_some() {
        args.views.write(&finished.profile, &owners, &output.destination)?;
    } else {
        is_kept = output.write_profile(format, &mut finished.profile)?;
    }
    let (profile, summary) = (&finished.profile, Summary { finished: &finished, counts: &counts });
    output.stats.iter().try_for_each(|stats| stats.write(|out| summary.write_stats(out)))?;
    if profile.samples.is_empty() && (filtered_out > 0 || is_narrowed) {
        say!("No sample passed the filters.");
    } else if profile.samples.is_empty() && counts.taken == 0 {
        say!("The input holds no samples.");
    } else if profiles < args.inputs.len() {
        summary.print_counts();
    }
    if is_narrowed && !profile.samples.is_empty() {
        let (column, kind) = (profile.default_sample_type, &profile.sample_types[profile.default_sample_type]);
        let (kept, name) = (percent(text::sum(profile, column), whole), printable(&kind.name));
        say!("Shares are of the stacks that were kept: {kept:.1}% of all ({name}: {}).", amount(whole, &kind.unit));
    }
    summary.print_blame(args.read.symbols.symbols);
    summary::print_unchecked(unchecked);
    output.print_next_step(is_kept);
    Ok(0)
}
