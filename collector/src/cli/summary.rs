//! What became of the samples: a few lines for the user, and `--stats` for programs.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::{self, Write};
use std::time::Duration;

use super::output::{Kind, Output};
use crate::aggregate::{Blame, Finished};
use crate::binary::Unusable;
use crate::export::Format;
use crate::source::Counts;
use crate::symbol::SymbolLevel;
use crate::text::printable;
use crate::unwind::EndReason;

/// How many files are named for each kind of trouble.
const BLAMED_FILES: usize = 3;
const OTHER_BUILDS: usize = 20;
const NOTABLE_WAITS: Duration = Duration::from_millis(10);

/// Rounded down, so that only all of them is 100%.
pub fn share(part: u64, whole: u64) -> String {
    match u128::from(part) * 1000 / u128::from(whole.max(1)) {
        0 if part > 0 => "<0.1%".into(),
        permille => format!("{}.{}%", permille / 10, permille % 10),
    }
}

pub struct Summary<'a> {
    pub finished: &'a Finished,
    pub counts: &'a Counts,
}

impl Summary<'_> {
    fn lost(&self) -> BTreeMap<&'static str, u64> {
        let no_room = Some(("profile-full", self.finished.tally.no_room)).filter(|&(_, count)| count > 0);
        self.counts.lost.clone().into_iter().chain(no_room).collect()
    }

    pub fn write_stats(&self, out: &mut dyn Write) -> io::Result<()> {
        let tally = &self.finished.tally;
        let incomplete: BTreeMap<_, _> = tally.incomplete().map(|(end, count)| (end.name(), count)).collect();
        let stats = serde_json::json!({
            "taken": self.counts.taken,
            "samples": tally.samples(),
            "complete": tally.ending(EndReason::Complete),
            "guessed": tally.ending(EndReason::CompleteGuessed) + tally.ending(EndReason::CompleteInferred),
            "incomplete": incomplete,
            "lost": self.lost(),
            "stack_bytes": tally.stack_bytes,
            "resyncs": self.counts.resyncs,
        });
        writeln!(out, "{stats:#}")
    }

    pub fn print_counts(&self) {
        let (tally, samples) = (&self.finished.tally, self.finished.tally.samples());
        let (seconds, lost) = (self.finished.profile.duration.as_secs_f64(), self.lost());
        let is_of_cpu_time = self.finished.profile.sample_types.iter().skip(1).all(|column| column.name == "cpu");
        if self.counts.taken == 0 && !is_of_cpu_time {
            say!("0 samples in {seconds:.1} s: the target caused none of these events, or too few to be seen.");
        } else if self.counts.taken == 0 {
            say!("0 samples in {seconds:.1} s: the target used no CPU time, or too little to be seen at this rate.");
        } else {
            let complete = share(tally.ending(EndReason::Complete), samples);
            let guessed = match tally.ending(EndReason::CompleteGuessed) {
                0 => String::new(),
                count => format!(", {} complete by frame pointers", share(count, samples)),
            };
            let noun = if samples == 1 { "sample" } else { "samples" };
            say!(
                "{samples} {noun} in {seconds:.1} s: {complete} complete{guessed}, {} lost.",
                lost.values().sum::<u64>()
            );
        }
        if let count @ 1.. = tally.ending(EndReason::CompleteInferred) {
            say!("  {} completed from other samples, which may be wrong", share(count, samples));
        }
        let mut incomplete: Vec<_> = tally.incomplete().collect();
        incomplete.sort_by_key(|&(_, count)| Reverse(count));
        for (end, count) in incomplete {
            say!("  {} cut short: {}{}", share(count, samples), end.name(), remedy(end.name()));
        }
        for (cause, count) in lost {
            say!("  {count} lost: {cause}{}", remedy(cause));
        }
        if self.counts.short_waits >= NOTABLE_WAITS {
            say!("  {:.0?} of waits below the minimum are left out (lower --min-wait)", self.counts.short_waits);
        }
        if tally.throttled {
            say!("  The kernel throttled sampling, so totals are too low; lower -F.");
        }
        print_notes(self.counts);
    }

    pub fn print_blame(&self, level: SymbolLevel) {
        for blame in self.finished.blame.iter().filter(|blame| is_other_build(blame)).take(OTHER_BUILDS) {
            let path = printable(&blame.path);
            say!("  {path} was not used: the file here is from another build; pass --symfs with the recorded one");
        }
        self.blame(
            "stacks end in",
            self.finished.tally.samples(),
            |blame| blame.cut_stacks,
            "it has no unwind tables for that code; install its debug file",
        );
        if level != SymbolLevel::None {
            self.blame(
                "frames have no name in",
                self.finished.frames,
                |blame| blame.unnamed_frames,
                "it has no symbols for that code",
            );
        }
    }

    /// Names the files that each account for at least 1% of `total`.
    fn blame(&self, what: &str, total: u64, count: impl Fn(&Blame) -> u64, otherwise: &str) {
        let mut files: Vec<_> =
            self.finished.blame.iter().filter(|&blame| count(blame) > total / 100 && !is_other_build(blame)).collect();
        files.sort_by_key(|&blame| Reverse(count(blame)));
        for blame in files.into_iter().take(BLAMED_FILES) {
            let advice = blame.advice.as_deref().unwrap_or(otherwise);
            say!("  {} of {what} {}: {}", share(count(blame), total), printable(&blame.path), printable(advice));
        }
    }
}

fn is_other_build(blame: &Blame) -> bool {
    blame.advice == Some(Unusable::OtherBuild.to_string())
}

pub fn print_unchecked(mut paths: Vec<std::path::PathBuf>) {
    paths.sort();
    let names: Vec<_> = paths.iter().take(BLAMED_FILES).map(|path| path.to_string_lossy()).collect();
    let more = match paths.len() - names.len() {
        0 => String::new(),
        count => format!(" and {count} more"),
    };
    if !names.is_empty() {
        say!("  Used unchecked, as the input has no build id for them: {}{more}", printable(&names.join(", ")));
    }
}

/// For a capture, whose stacks are not yet unwound.
pub fn print_captured(counts: &Counts, duration: Duration, bytes: u64) {
    let (lost, size) = (counts.lost.values().sum::<u64>(), indicatif::BinaryBytes(bytes));
    say!(
        "{} samples captured in {:.1} s, in {size}: {lost} lost.",
        counts.taken.saturating_sub(lost),
        duration.as_secs_f64()
    );
    for (cause, count) in &counts.lost {
        say!("  {count} lost: {cause}{}", remedy(cause));
    }
    print_notes(counts);
}

fn print_notes(counts: &Counts) {
    counts.notes.iter().for_each(|note| say!("  {}", printable(note)));
}

pub fn print_next_step(output: &Output) {
    if let Some(path) = output.destination.path().filter(|path| path.is_file()) {
        let path = path.to_string_lossy();
        let plain = path.chars().all(|c| c.is_alphanumeric() || "/._-+".contains(c));
        let path = if plain { path.into_owned() } else { format!("'{}'", printable(&path).replace('\'', r"'\''")) };
        let opener = match output.kind {
            Kind::Capture => "stackslice report",
            Kind::Profile(Format::Pprof) => "go tool pprof -http=:",
            Kind::Profile(Format::Gmon) => "gprof -b -p PROGRAM",
            Kind::Profile(Format::Svg) => "xdg-open",
            Kind::Profile(Format::Firefox) => return say!("Load {path} at https://profiler.firefox.com"),
            Kind::Profile(_) => "less -S",
        };
        say!("Open it with: {opener} {path}");
    }
}

/// For the end reasons and causes of loss that a flag can cure.
fn remedy(name: &str) -> &'static str {
    match name {
        "stack-limit" => " (raise --max-stack, or the size in perf's --call-graph dwarf,SIZE)",
        "ring-pressure" | "ring-full" => " (raise --ring-size, or lower -F)",
        "backlog-full" => " (unwinding fell behind; lower -F)",
        "recorder-dropped" => " (raise perf's -m, or lower its -F)",
        "profile-full" => " (record for less time, or lower -F)",
        _ => "",
    }
}
