//! Reads inputs of every kind into one profile, for `report` and for `diff`.

use std::collections::BTreeSet;
use std::io::IsTerminal;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use super::filter::FilterArgs;
use crate::aggregate::{Blame, Collector, Finished, Tally, outline};
use crate::binary::Files;
use crate::cli::output::SymbolArgs;
use crate::cli::progress::Progress;
use crate::event::{Sink, Waiting};
use crate::export::Format;
use crate::import::{self, Merger};
use crate::process::ProcessTable;
use crate::profile::Profile;
use crate::source::{self, Counts, Input, Opened, Recording};
use crate::symbol::{SymbolLevel, Symbolizer};
use crate::text::printable;

#[derive(clap::Args)]
pub struct ReadArgs {
    /// Complete stacks that were cut at a limit, from other samples of the thread. The result may be wrong
    #[arg(long, help_heading = None)]
    join_stacks: bool,
    /// Leave out Python's frames, and the names of JIT-compiled code, from captures and perf.data
    #[arg(long, help_heading = None)]
    native_only: bool,
    #[command(flatten)]
    pub filter: FilterArgs,
    #[command(flatten)]
    pub symbols: SymbolArgs,
    /// Look for the recorded binaries here first, under their paths or their bare names
    #[arg(long, value_name = "DIR", help_heading = "Symbols")]
    symfs: Option<PathBuf>,
}

impl ReadArgs {
    pub fn check(&self, inputs: &[PathBuf]) -> Result<()> {
        self.filter.check()?;
        let from_stdin = inputs.iter().filter(|input| *input == Path::new("-")).count();
        ensure!(from_stdin < 2, "standard input can be read only once; pass - once");
        ensure!(
            from_stdin == 0 || !std::io::stdin().is_terminal(),
            "standard input is a terminal; pipe a recording to -"
        );
        Ok(())
    }
}

pub struct Reader<'a> {
    args: &'a ReadArgs,
    format: Format,
    files: Arc<Files>,
    symbolizer: Symbolizer,
    merger: Merger,
    totals: Totals,
}

/// What the summary tells of all inputs together.
#[derive(Default)]
pub struct Totals {
    pub tally: Tally,
    pub frames: u64,
    pub blame: Vec<Blame>,
    pub counts: Counts,
    pub filtered_out: u64,
    /// How many inputs were finished profiles.
    pub profiles: usize,
    /// Binaries that were used though the input has no build id for them.
    pub unchecked: Vec<PathBuf>,
    /// The users who own the inputs.
    pub owners: BTreeSet<u32>,
}

impl<'a> Reader<'a> {
    /// `format` is what the profile will be written as.
    pub fn new(args: &'a ReadArgs, format: Format) -> Result<Self> {
        crate::cli::open_files::raise_limit();
        let files = Arc::new(Files::new(args.symbols.search_under(args.symfs.as_deref())?));
        let symbolizer = Symbolizer::new(files.clone(), args.symbols.symbols);
        Ok(Self { args, format, files, symbolizer, merger: Merger::default(), totals: Totals::default() })
    }

    /// Adds the inputs together, and warns of what was wrong with them.
    pub fn read_all(mut self, inputs: &[PathBuf]) -> Result<(Profile, Totals)> {
        let (progress, mut warnings) = (Progress::new(), Vec::new());
        for input in inputs {
            let name = if input == Path::new("-") { "standard input".into() } else { input.to_string_lossy() };
            progress.show(format!("Reading {}…", printable(&name)));
            let found = self.read(input).with_context(|| format!("cannot read {name}"))?;
            warnings.extend(found.iter().map(|warning| format!("{name}: {warning}")));
        }
        drop(progress);
        warnings.iter().for_each(|warning| say!("stackslice: warning: {}", printable(warning)));
        Ok((self.merger.finish(), Totals { unchecked: self.files.unchecked(), ..self.totals }))
    }

    /// Adds an input, and returns what was wrong with it.
    fn read(&mut self, path: &Path) -> Result<Vec<String>> {
        ensure!(!path.is_dir(), "it is a folder; name the files in it, as with {}", path.join("*").display());
        let input = Input::open(path)?;
        self.totals.owners.extend(input.owner);
        let (profile, warnings) = match source::open(input)? {
            Opened::Recording(mut recording) => (self.replay(&mut *recording)?, recording.facts().warnings.clone()),
            Opened::Other(input) => (self.import(input)?, Vec::new()),
        };
        self.merger.add(profile)?;
        Ok(warnings)
    }

    fn replay(&mut self, recording: &mut dyn Recording) -> Result<Profile> {
        let filter = &self.args.filter;
        let mut collector = Collector::new(self.files.clone(), |_| ());
        if self.args.native_only {
            collector.native_only();
        }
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
        profile.label_users(&facts.users);
        filter.narrow(&mut profile, facts)?;

        let totals = &mut self.totals;
        totals.tally.absorb(&tally);
        totals.add_blame(frames, blame);
        totals.filtered_out += filtered_out;
        totals.counts.taken = totals.counts.taken.saturating_add(facts.counts.taken.saturating_sub(filtered_out));
        totals.counts.notes.extend(facts.counts.notes.iter().filter(|_| !self.args.native_only).cloned());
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
        // Other tools, and our own earlier versions, write true addresses.
        profile.move_addresses();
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
