//! The replay corpus: a capture of each hard case for each architecture, beside the stacks that it must give.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::cases::{self, Case};
use crate::machine::Arch;
use crate::profile::{Profile, Sample, fold_recursion};
use crate::programs;

pub const LEAST_SAMPLES: u64 = 20;

pub struct Entry {
    pub case: &'static Case,
    pub arch: Arch,
}

/// Every case whose program can do without the C library.
pub fn entries() -> impl Iterator<Item = Entry> {
    let cases = cases::ALL.iter().filter(|case| !case.needs_c_library);
    let pairs = cases.flat_map(|case| [Arch::X86_64, Arch::Aarch64].map(|arch| Entry { case, arch }));
    pairs.filter(|entry| programs::named(entry.case.program).exists_for(entry.arch))
}

impl Entry {
    pub fn capture(&self) -> PathBuf {
        let corpus = Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/corpus");
        corpus.join(self.arch.name()).join(self.case.name).with_extension("slices")
    }

    /// The file that holds what [`list_stacks`] must give.
    pub fn stacks(&self) -> PathBuf {
        self.capture().with_extension("stacks")
    }
}

/// One line for each distinct stack: its count, its end reason, and its frames from the root, with their lines.
pub fn list_stacks(profile: &Profile) -> String {
    let mut counts = BTreeMap::<String, u64>::new();
    for sample in &profile.samples {
        *counts.entry(spell(sample)).or_default() += sample.count();
    }
    counts.iter().map(|(stack, count)| format!("{count} {stack}\n")).collect()
}

fn spell(sample: &Sample) -> String {
    let mut words = Vec::new();
    for frame in &sample.user {
        if frame.lines.is_empty() {
            words.push(frame.name().to_owned());
        }
        for line in &frame.lines {
            words.push(if line.line == 0 { line.function.clone() } else { format!("{}:{}", line.function, line.line) });
        }
    }
    words.extend(sample.kernel.iter().map(|frame| format!("{}[k]", frame.name())));
    format!("({}) {}", sample.end(), fold_recursion(&words).join(" ")).trim_end().to_owned()
}
