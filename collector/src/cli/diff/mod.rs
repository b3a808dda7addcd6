//! `stackslice diff`: what changed between two profiles, and whether that should fail a CI job.

mod table;

use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::report::{ReadArgs, Reader, percentage};
use crate::destination::Destination;
use crate::export::{Format, flame};
use crate::import::Merger;
use crate::profile::Profile;
use crate::text::printable;
use crate::view::comparison::{self, Change, Comparison};
use crate::view::text;

/// As with diff(1).
const REGRESSION: u8 = 1;
pub const TROUBLE: u8 = 2;
/// More samples than days of a busy host give. Folded stacks that count this high hold weights.
const IMPLAUSIBLE_SAMPLES: u128 = 100_000_000;
/// Each is weighed in a pass of its own over the stacks of all.
const MAX_RUNS: usize = 100;
const NAMED_REGRESSIONS: usize = 10;

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// A capture, perf.data, pprof or folded stacks; a folder of several runs; or - for standard input
    before: PathBuf,
    /// The same, after the change
    after: PathBuf,
    /// Exit with 1 if a function grew by more than this part of its own cost, and by more than noise
    #[arg(long, value_name = "PERCENT", value_parser = percentage)]
    fail_above: Option<f64>,
    /// Leave functions with less of a share in both profiles out of the table and of --fail-above
    #[arg(long, value_name = "PERCENT", default_value_t = 1.0, value_parser = percentage)]
    min_percent: f64,
    /// Show this many rows at most
    #[arg(short = 'n', long, value_name = "N", default_value_t = 30)]
    limit: usize,
    /// Compare this column, such as off-cpu [default: the one that both profiles show]
    #[arg(long, value_name = "NAME")]
    column: Option<String>,
    /// Write a differential flame graph (.svg) as well, or the table here (.txt)
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    read: ReadArgs,
}

pub fn run(args: Args) -> Result<u8> {
    let inputs = [args.before.clone(), args.after.clone()];
    args.read.check(&inputs)?;
    let (table_to, graph_to) = destinations(args.output.as_deref(), &inputs)?;
    let (mut before, mut after) = (read(&args.before, &args.read)?, read(&args.after, &args.read)?);
    choose_column(args.column.as_deref(), &mut before, &mut after)?;
    args.read.filter.focus(&mut [&mut before, &mut after]);
    for (profile, path) in [&before, &after].into_iter().zip(&inputs) {
        let (column, path) = (profile.default_sample_type, path.to_string_lossy());
        let (whole, name) = (text::sum(profile, column), &profile.sample_types[column].name);
        ensure!(whole > 0, "{path} has no {name} to compare; record for longer, or pass fewer filters");
        if name == "samples" && whole > IMPLAUSIBLE_SAMPLES {
            let advice = "its counts look like weights, so noise will pass for change; compare pprof files";
            say!("stackslice: warning: {}: {advice}", printable(&path));
        }
    }
    comparison::name_alike([&mut before, &mut after]);

    let mut comparison = comparison::compare(&before, &after);
    comparison.functions.retain(|function| function.total.shares.iter().any(|share| 100.0 * share >= args.min_percent));
    if let Some(destination) = graph_to {
        destination.write(|out| flame::write_diff(&before, &after, out))?;
    }
    table_to.write(|out| {
        let mut out = BufWriter::new(out);
        table::write([&before, &after], &comparison, args.limit, &mut out)?;
        out.flush()
    })?;
    let has_waits = matches!(&*after.sample_types[after.default_sample_type].name, "off-cpu" | "wall");
    Ok(args.fail_above.map_or(0, |allowed| judge(&comparison, allowed, args.min_percent, has_waits)))
}

/// A file, or the runs in a folder added together.
fn read(path: &Path, args: &ReadArgs) -> Result<Profile> {
    let mut runs = vec![path.to_owned()];
    if path != Path::new("-") && path.is_dir() {
        let entries = std::fs::read_dir(path).with_context(|| format!("cannot read {}", path.display()))?;
        let is_visible = |run: &PathBuf| !run.file_name().unwrap_or_default().as_encoded_bytes().starts_with(b".");
        let paths = entries.filter_map(|entry| Some(entry.ok()?.path()));
        runs = paths.filter(|run| is_visible(run) && run.is_file()).take(MAX_RUNS + 1).collect();
        let most = format!("from 1 to {MAX_RUNS} profiles");
        ensure!(
            (1..=MAX_RUNS).contains(&runs.len()),
            "the folder {} must hold {most}, one for each run",
            path.display()
        );
        runs.sort();
    }
    let mut merger = Merger::default();
    for (index, run) in runs.chunks(1).enumerate() {
        let (mut profile, _) = Reader::new(args, Format::Table)?.read_all(run)?;
        comparison::mark_run(&mut profile, index);
        merger.add(profile).with_context(|| format!("cannot add {}", run[0].display()))?;
    }
    let profile = merger.finish();
    profile.validate()?;
    Ok(profile)
}

/// Where the table and the flame graph go.
fn destinations(output: Option<&Path>, inputs: &[PathBuf]) -> Result<(Destination, Option<Destination>)> {
    let Some(path) = output.filter(|path| *path != Path::new("-")) else { return Ok((Destination::Stdout, None)) };
    let real = path.canonicalize().ok();
    let is_input = real.is_some() && inputs.iter().any(|input| input.canonicalize().ok() == real);
    ensure!(!is_input, "{} is both an input and an output; choose another path", path.display());
    match Format::of_path(path) {
        Some(Format::Svg) => Ok((Destination::Stdout, Some(Destination::check(path)?))),
        Some(Format::Table) => Ok((Destination::check(path)?, None)),
        _ => bail!("cannot tell what to write to {}; name it .svg for a flame graph, or .txt", path.display()),
    }
}

/// Has both profiles show the same thing.
fn choose_column(name: Option<&str>, before: &mut Profile, after: &mut Profile) -> Result<()> {
    if let Some(name) = name {
        before.show_column(name).context("in BEFORE")?;
        after.show_column(name).context("in AFTER")?;
    }
    let [old, new] = [&*before, &*after].map(|profile| &profile.sample_types[profile.default_sample_type]);
    let places = |kind| {
        let place = |profile: &Profile| profile.sample_types.iter().position(|other| other == kind);
        place(before).zip(place(after))
    };
    let Some(columns) = places(old).or_else(|| places(new)) else {
        bail!("BEFORE measures {} and AFTER measures {}; record both with the same -e", old.name, new.name)
    };
    (before.default_sample_type, after.default_sample_type) = columns;
    Ok(())
}

/// Gives the verdict, and returns the exit status.
fn judge(comparison: &Comparison, allowed: f64, min_percent: f64, has_waits: bool) -> u8 {
    let fails =
        |change: &Change| change.is_real && 100.0 * change.growth > allowed && 100.0 * change.shares[1] >= min_percent;
    let regressions = comparison.functions.iter().filter_map(|function| {
        // What a new caller adds shows in the totals of its callers, and in the self time of its callees.
        let total = Some(("total", function.total)).filter(|_| function.total.shares[0] > 0.0);
        let mut measures = [("self", function.own)].into_iter().chain(total);
        measures.find(|(_, change)| fails(change)).map(|(measure, change)| (&function.name, measure, change))
    });
    let regressions: Vec<_> = regressions.collect();
    if regressions.is_empty() {
        say!("Passed: no function grew by more than {allowed}%, beyond noise.");
        if allowed > 0.0 && 100.0 * comparison.resolution > allowed {
            let least = 100.0 * comparison.resolution;
            let cure = if has_waits { "--ignore the stacks of idle threads" } else { "raise -F or run longer" };
            say!("stackslice: warning: with so few samples, growth below {least:.0}% goes unseen; {cure}");
        }
        return 0;
    }
    say!("Failed: {} grew by more than {allowed}%.", table::functions(regressions.len()));
    for (name, measure, change) in regressions.iter().take(NAMED_REGRESSIONS) {
        say!("  {} {measure}: {}", table::growth(change), printable(name));
    }
    if comparison.runs == [1, 1] {
        say!("Runs can also differ for the machine's reasons. To allow for that, pass two folders of several runs.");
    }
    REGRESSION
}
