//! Expected call chains, and the judging of samples against them.
//!
//! A pattern lists frames from the root, with spaces between. In a frame, `*` stands for any text and `|` parts
//! alternatives. A frame that ends in `?` is optional, in `+` occurs once or more, and in `{N}` exactly N times.
//! `...` stands for any number of frames. `MAIN` is glibc's way to `main`, and `THREAD` its way to a thread's function.

use anyhow::{Result, ensure};

use crate::machine;
use crate::profile::{Profile, Sample, describe};

/// Whether `names`, root first, are exactly what `pattern` describes.
pub fn matches(pattern: &str, names: &[impl AsRef<str>]) -> bool {
    let pattern = pattern.replace("MAIN", "_start * * main").replace("THREAD", "* *");
    let steps: Vec<_> = pattern.split_whitespace().map(Step::parse).collect();
    follow(&steps, names)
}

struct Step<'a> {
    name: &'a str,
    least: usize,
    most: usize,
}

impl<'a> Step<'a> {
    fn parse(word: &'a str) -> Self {
        let counted = || {
            let (name, count) = word.strip_suffix('}')?.rsplit_once('{')?;
            count.parse().ok().map(|count| (name, count, count))
        };
        let (name, least, most) = (word == "...")
            .then_some(("*", 0, usize::MAX))
            .or_else(|| Some((word.strip_suffix('?')?, 0, 1)))
            .or_else(|| Some((word.strip_suffix('+')?, 1, usize::MAX)))
            .or_else(counted)
            .unwrap_or((word, 1, 1));
        Self { name, least, most }
    }

    fn admits(&self, name: &str) -> bool {
        self.name == name || self.name.split('|').any(|alternative| glob(alternative, name))
    }
}

fn follow(steps: &[Step<'_>], names: &[impl AsRef<str>]) -> bool {
    let Some((step, later)) = steps.split_first() else { return names.is_empty() };
    let run = names.iter().take(step.most).take_while(|name| step.admits(name.as_ref())).count();
    (step.least..=run).rev().any(|taken| follow(later, &names[taken..]))
}

fn glob(pattern: &str, text: &str) -> bool {
    let Some((head, tail)) = pattern.split_once('*') else { return pattern == text };
    text.strip_prefix(head).is_some_and(|rest| {
        tail.is_empty() || rest.char_indices().any(|(at, _)| glob(tail, &rest[at..])) || glob(tail, "")
    })
}

/// Where a program reads the clock and waits for the test.
const PACING: &str = "running|running()|*::running";

/// Whether the kernel was replacing or tearing down the address space, which leaves no user stack to unwind.
pub fn is_in_exec_or_exit(sample: &Sample) -> bool {
    matches!(sample.end(), "in-exec" | "in-exit") && !sample.kernel.is_empty()
}

/// What the samples of a program must be.
#[derive(Clone, Copy, Debug)]
pub struct Expected {
    /// The chains that the program exists to show. Each must occur.
    pub chains: &'static [&'static str],
    /// The chains on the way to those, which are right too.
    pub on_the_way: &'static [&'static str],
    /// The end reasons that `chains` may have.
    pub ends: &'static [&'static str],
    /// The share of the samples that `chains` must make up together.
    least_percent: u64,
    /// A kernel function that must show on top of one of `chains`.
    kernel: Option<&'static str>,
    execs_and_exits: bool,
}

impl Expected {
    pub const fn chains(chains: &'static [&'static str]) -> Self {
        Self { chains, on_the_way: &[], ends: &["complete"], least_percent: 50, kernel: None, execs_and_exits: false }
    }

    pub const fn on_the_way(self, on_the_way: &'static [&'static str]) -> Self {
        Self { on_the_way, ..self }
    }

    pub const fn ends(self, ends: &'static [&'static str]) -> Self {
        Self { ends, ..self }
    }

    pub const fn at_least_percent(self, least_percent: u64) -> Self {
        Self { least_percent, ..self }
    }

    pub const fn under_kernel(self, function: &'static str) -> Self {
        Self { kernel: Some(function), ..self }
    }

    /// The program execs or exits while it is sampled, so [`is_in_exec_or_exit`] is a right result too.
    pub const fn with_execs_and_exits(self) -> Self {
        Self { execs_and_exits: true, least_percent: 25, ..self }
    }

    /// Whether the program can have this chain of user frames, root first and without inlined calls. A chain that
    /// stops in a caller of the expected leaf is right as well, since callers run a few instructions of their own.
    pub fn admits(&self, names: &[impl AsRef<str>]) -> bool {
        let pacing = names.iter().position(|name| Step::parse(PACING).admits(name.as_ref()));
        let names = &names[..pacing.map_or(names.len(), |at| at.max(1))];
        self.chains.iter().chain(self.on_the_way).any(|pattern| matches(pattern, names)) || self.is_in_caller(names)
    }

    fn is_in_caller(&self, names: &[impl AsRef<str>]) -> bool {
        self.chains.iter().any(|pattern| {
            let words: Vec<_> = pattern.split_whitespace().collect();
            // An optional caller, such as one that ends in a tail call, runs instructions of its own too.
            let callers = (0..words.len().saturating_sub(1)).map(|last| (last, words[last].trim_end_matches('?')));
            let mut named = callers.filter(|(_, caller)| !["THREAD", "...", "*"].contains(caller));
            named.any(|(last, caller)| matches(&[&words[..last], &[caller]].concat().join(" "), names))
        })
    }

    /// Checks all the samples of a program that ran for [`machine::run_time`] at [`machine::rate`].
    pub fn check(&self, profile: &Profile) -> Result<()> {
        self.check_at_least(profile, machine::least_samples(machine::run_time(), machine::rate()))
    }

    /// At least 99% of all the samples are right, and none that claims to be complete is wrong.
    pub fn check_at_least(&self, profile: &Profile, least: u64) -> Result<()> {
        let total = profile.total();
        let all = || describe(&profile.samples);
        ensure!(total >= least, "{total} samples, where at least {least} were due:{}", all());

        let ends_well = |sample: &Sample| self.ends.contains(&sample.end());
        let (mut shown, mut wrong, mut kernel_shown) = (vec![0; self.chains.len()], Vec::new(), false);
        for sample in &profile.samples {
            let names = sample.names();
            match self.chains.iter().position(|pattern| matches(pattern, &names)) {
                Some(index) if ends_well(sample) => {
                    shown[index] += sample.count();
                    kernel_shown |= self.kernel.is_none_or(|name| sample.kernel.iter().any(|f| glob(name, f.name())));
                }
                None if self.admits(&names) && (ends_well(sample) || sample.end() == "complete") => {}
                _ if self.execs_and_exits && is_in_exec_or_exit(sample) => {}
                _ => wrong.push(sample),
            }
        }
        let wanted = format!("{:?} ending as {:?}", self.chains, self.ends);
        let false_claims: Vec<_> = wrong.iter().copied().filter(|sample| sample.end() == "complete").collect();
        ensure!(false_claims.is_empty(), "complete, yet not {wanted}:{}", describe(false_claims));
        let missed: u64 = wrong.iter().map(|sample| sample.count()).sum();
        ensure!(missed * 100 <= total, "{missed} of {total} samples are not {wanted}:{}", describe(wrong));
        let enough = shown.iter().sum::<u64>() * 100 >= total * self.least_percent;
        ensure!(enough && !shown.contains(&0), "only {shown:?} of {total} samples are {wanted}:{}", all());
        ensure!(kernel_shown, "no sample is in the kernel's {:?}:{}", self.kernel, all());
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fits(pattern: &str, chain: &str) -> bool {
        matches(pattern, &chain.split(' ').collect::<Vec<_>>())
    }

    #[test]
    fn a_missing_extra_or_foreign_frame_does_not_match() {
        assert!(fits("MAIN a b", "_start x y main a b"));
        for wrong in ["x y main a b", "_start x y main b", "_start x y main a a b", "_start x y main a bc"] {
            assert!(!fits("MAIN a b", wrong), "{wrong}");
        }
    }

    #[test]
    fn repeats_are_counted() {
        assert!(fits("a{3} b? c+ ... d|e*f", "a a a c c x y e-f"));
        assert!(!fits("a{3} b", "a a b"));
        assert!(!fits("a{3} b", "a a a a b"));
    }

    #[test]
    fn a_caller_is_admitted_only_with_its_own_callers() {
        let expected = Expected::chains(&["root a b"]);
        assert!(expected.admits(&["root", "a"]));
        assert!(!expected.admits(&["root", "b"]));
        assert!(!expected.admits(&["a"]));
        let optional = Expected::chains(&["root a? *? b"]);
        assert!(optional.admits(&["root", "a"]) && !optional.admits(&["root", "c"]));
    }
}
