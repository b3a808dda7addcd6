//! `stackslice report`: turns recordings and finished profiles into any output format, without privileges.

mod filter;

use std::io::IsTerminal;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

use self::filter::FilterArgs;
use super::output::{Kind, OutputArgs, SymbolArgs, outline};
use super::progress::Progress;
use super::summary::{self, Summary};
use crate::aggregate::{Blame, Collector, Finished, Tally};
use crate::binary::Files;
use crate::event::{Sink, Waiting};
use crate::export::Format;
use crate::import::{self, Merger};
use crate::process::ProcessTable;
use crate::profile::Profile;
use crate::source::{self, Counts, Input, Opened, Recording};
use crate::symbol::{SymbolLevel, Symbolizer};
use crate::text::printable;

#[derive(clap::Args)]
#[group(skip)]
#[command(mut_arg("output", |output| output.help("Where to write [default: standard output]")))]
#[command(mut_arg("format", |format| format.help("The format [default: by the output's name, else a table]")))]
pub struct Args {
    /// Captures, perf.data, pprof or folded stacks; - for standard input. Several are added together
    #[arg(required = true, value_name = "INPUT")]
    inputs: Vec<PathBuf>,
    /// Complete stacks that were cut at a limit, from other samples of the thread. The result may be wrong
    #[arg(long)]
    join_stacks: bool,
    #[command(flatten)]
    filter: FilterArgs,
    #[command(flatten)]
    output: OutputArgs,
    #[command(flatten)]
    symbols: SymbolArgs,
    /// Look for the recorded binaries here first, under their paths or their bare names
    #[arg(long, value_name = "DIR", help_heading = "Symbols")]
    symfs: Option<PathBuf>,
}

pub fn run(args: Args) -> Result<u8> {
    args.filter.check()?;
    let output = args.output.check(Format::Table)?;
    let Kind::Profile(format) = output.kind else {
        bail!("only `stackslice record` writes captures; choose another format")
    };
    let from_stdin = args.inputs.iter().filter(|input| *input == Path::new("-")).count();
    ensure!(from_stdin < 2, "standard input can be read only once; pass - once");
    ensure!(from_stdin == 0 || !std::io::stdin().is_terminal(), "standard input is a terminal; pipe a recording to -");
    for input in &args.inputs {
        ensure!(!output.replaces(input), "{} is both an input and an output; choose another path", input.display());
    }
    super::record::raise_open_file_limit();

    let files = Arc::new(Files::new(args.symbols.search_under(args.symfs.as_deref())?));
    let mut report = Report {
        args: &args,
        format,
        symbolizer: Symbolizer::new(files.clone(), args.symbols.symbols),
        files,
        merger: Merger::default(),
        totals: Totals::default(),
    };
    let progress = Progress::new();
    for input in &args.inputs {
        let name = if input == Path::new("-") { "standard input".into() } else { input.to_string_lossy() };
        progress.show(format!("Reading {}…", printable(&name)));
        let warnings = report.read(input).with_context(|| format!("cannot read {name}"))?;
        report.totals.warnings.extend(warnings.iter().map(|warning| format!("{name}: {warning}")));
    }
    drop(progress);
    let Totals { tally, frames, blame, counts, filtered_out, profiles, warnings } = report.totals;
    ensure!(profiles == 0 || output.stats.is_none(), "--stats needs captures or perf.data; leave it out");
    warnings.iter().for_each(|warning| say!("stackslice: warning: {}", printable(warning)));

    let mut finished = Finished { profile: report.merger.finish(), tally, frames, blame };
    output.write_profile(format, &mut finished.profile)?;
    let summary = Summary { finished: &finished, counts: &counts };
    output.stats.iter().try_for_each(|stats| stats.write(|out| summary.write_stats(out)))?;
    if finished.profile.samples.is_empty() && filtered_out > 0 {
        say!("No sample passed the filters.");
    } else if finished.profile.samples.is_empty() && counts.taken == 0 {
        say!("The input holds no samples.");
    } else if profiles < args.inputs.len() {
        summary.print_counts();
    }
    summary.print_blame(args.symbols.symbols);
    summary::print_unchecked(report.files.unchecked());
    summary::print_next_step(&output);
    Ok(0)
}

struct Report<'a> {
    args: &'a Args,
    format: Format,
    files: Arc<Files>,
    symbolizer: Symbolizer,
    merger: Merger,
    totals: Totals,
}

/// What the summary tells of all inputs together.
#[derive(Default)]
struct Totals {
    tally: Tally,
    frames: u64,
    blame: Vec<Blame>,
    counts: Counts,
    filtered_out: u64,
    /// How many inputs were finished profiles.
    profiles: usize,
    warnings: Vec<String>,
}

impl Report<'_> {
    /// Adds an input, and returns what was wrong with it.
    fn read(&mut self, path: &Path) -> Result<Vec<String>> {
        let (profile, warnings) = match source::open(Input::open(path)?)? {
            Opened::Recording(mut recording) => (self.replay(&mut *recording)?, recording.facts().warnings.clone()),
            Opened::Other(input) => (self.import(input)?, Vec::new()),
        };
        self.merger.add(profile)?;
        Ok(warnings)
    }

    fn replay(&mut self, recording: &mut dyn Recording) -> Result<Profile> {
        let filter = &self.args.filter;
        let mut collector = Collector::new(self.files.clone(), |_| ());
        if self.args.join_stacks {
            collector.join_stacks();
        }
        let (mut names, mut filtered_out) = (ProcessTable::default(), 0);
        while let Some((event, facts)) = recording.next_event()? {
            if self.format.shows_time() {
                collector.keep_timeline(facts.origin);
            }
            if filter.passes(&event, facts, &mut names) {
                // It never declines to wait when it may.
                let _ = collector.accept(&event, Waiting::Allowed);
            } else {
                filtered_out += 1;
            }
        }
        let facts = recording.facts();
        self.symbolizer.kernel_names = facts.kernel.clone();
        let Finished { mut profile, tally, frames, blame } =
            collector.take().finish(&mut self.symbolizer, outline(facts));
        filter.narrow(&mut profile, facts)?;

        let totals = &mut self.totals;
        totals.tally.absorb(&tally);
        totals.add_blame(frames, blame);
        totals.filtered_out += filtered_out;
        totals.counts.taken = totals.counts.taken.saturating_add(facts.counts.taken.saturating_sub(filtered_out));
        totals.counts.resyncs = totals.counts.resyncs.saturating_add(facts.counts.resyncs);
        for (&cause, &count) in &facts.counts.lost {
            let lost = totals.counts.lost.entry(cause).or_default();
            *lost = lost.saturating_add(count);
        }
        Ok(profile)
    }

    fn import(&mut self, input: Input) -> Result<Profile> {
        let mut profile = import::read(input)?;
        let before = profile.samples.len();
        self.args.filter.apply(&mut profile)?;
        self.totals.filtered_out += (before - profile.samples.len()) as u64;
        self.totals.profiles += 1;
        if self.format == Format::Gmon {
            import::locate_program(&mut profile, &self.files);
        }
        if self.args.symbols.symbols != SymbolLevel::None {
            let (frames, blame) = import::symbolize(&mut profile, &self.files, &mut self.symbolizer);
            self.totals.add_blame(frames, blame);
        }
        Ok(profile)
    }
}

impl Totals {
    fn add_blame(&mut self, frames: u64, blame: Vec<Blame>) {
        self.frames += frames;
        self.blame.extend(blame);
        self.blame.sort_by(|a, b| (&a.path, &a.advice).cmp(&(&b.path, &b.advice)));
        self.blame.dedup_by(|next, kept| {
            let same = (&next.path, &next.advice) == (&kept.path, &kept.advice);
            if same {
                kept.cut_stacks += next.cut_stacks;
                kept.unnamed_frames += next.unnamed_frames;
            }
            same
        });
    }
}
