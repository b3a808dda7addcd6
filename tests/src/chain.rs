//! Expected call chains, and the judging of samples against them.
//!
//! A pattern lists frames from the root, with spaces between. In a frame, `*` stands for any text and `|` parts
//! alternatives. A frame that ends in `?` is optional, in `+` occurs once or more, and in `{N}` exactly N times.
//! `...` stands for any number of frames. `MAIN` is glibc's way to `main`, and `THREAD` its way to a thread's function.

use anyhow::{Result, ensure};

use crate::profile::{Profile, Sample, describe};
use crate::{machine, odds};

/// Whether `names`, root first, are exactly what `pattern` describes.
pub fn matches(pattern: &str, names: &[impl AsRef<str>]) -> bool {
    follow(&steps(pattern), names)
}

/// Whether `names` are what `pattern` describes, less some of its outer frames.
fn matches_inner_part(pattern: &str, names: &[impl AsRef<str>]) -> bool {
    let steps = steps(pattern);
    (0..steps.len()).any(|first| {
        let mut inner = steps[first..].to_vec();
        inner[0].least = 0;
        follow(&inner, names)
    })
}

fn steps(pattern: &str) -> Vec<Step<'_>> {
    let spell_out = |word| match word {
        "MAIN" => vec!["_start", "*", "*", "main"],
        "THREAD" => vec!["*", "*"],
        word => vec![word],
    };
    pattern.split_whitespace().flat_map(spell_out).map(Step::parse).collect()
}

#[derive(Clone, Copy)]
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

/// Whether the kernel was replacing or tearing down the address space, which leaves no user stack to unwind. The
/// kernel's own frames must bear the end reason out.
pub fn is_in_exec_or_exit(sample: &Sample) -> bool {
    let system_call = match sample.end() {
        "in-exec" => "*execve*",
        "in-exit" => "do_exit|do_group_exit|*sys_exit*",
        _ => return false,
    };
    sample.user.is_empty() && sample.kernel.iter().any(|frame| matches(system_call, &[frame.name()]))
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
    /// The least share of its time that the program spends in `chains`.
    share: f64,
    /// The greatest share of its time that it spends in exec or exit, where it may have no user stack.
    share_in_exec_or_exit: f64,
    /// A kernel function that must show on top of one of `chains`.
    kernel: Option<&'static str>,
}

enum Verdict {
    /// It is the chain with this index.
    Shown(usize),
    OnTheWay,
    InExecOrExit,
    /// Its frames are right as far as they go, and its end reason says that they are not all.
    Cut,
    Wrong,
}

impl Expected {
    pub const fn chains(chains: &'static [&'static str]) -> Self {
        Self { chains, on_the_way: &[], ends: &["complete"], share: 0.95, share_in_exec_or_exit: 0.0, kernel: None }
    }

    pub const fn on_the_way(self, on_the_way: &'static [&'static str]) -> Self {
        Self { on_the_way, ..self }
    }

    pub const fn ends(self, ends: &'static [&'static str]) -> Self {
        Self { ends, ..self }
    }

    pub const fn share(self, share: f64) -> Self {
        Self { share, ..self }
    }

    pub const fn in_exec_or_exit(self, share_in_exec_or_exit: f64) -> Self {
        Self { share_in_exec_or_exit, ..self }
    }

    pub const fn under_kernel(self, function: &'static str) -> Self {
        Self { kernel: Some(function), ..self }
    }

    /// Whether the program can have this chain of user frames, root first and without inlined calls.
    pub fn admits(&self, names: &[impl AsRef<str>]) -> bool {
        self.true_patterns().iter().any(|pattern| matches(pattern, without_pacing(names)))
    }

    /// The listed chains, and those that stop in a caller of an expected leaf: callers run instructions of their own.
    fn true_patterns(&self) -> Vec<String> {
        let mut patterns: Vec<_> = self.chains.iter().chain(self.on_the_way).map(|&it| it.to_owned()).collect();
        for chain in self.chains {
            let words: Vec<_> = chain.split_whitespace().collect();
            for last in 0..words.len().saturating_sub(1) {
                // A caller is optional if it ends in a tail call, and it is there until then.
                let caller = words[last].trim_end_matches('?');
                if !["THREAD", "...", "*"].contains(&caller) {
                    patterns.push([&words[..last], &[caller]].concat().join(" "));
                }
            }
        }
        patterns
    }

    fn judge(&self, sample: &Sample) -> Verdict {
        let names = sample.names();
        let ends_well = self.ends.contains(&sample.end());
        let is_whole = sample.end().starts_with("complete");
        match self.chains.iter().position(|pattern| matches(pattern, &names)) {
            Some(index) if ends_well => Verdict::Shown(index),
            None if self.admits(&names) && (ends_well || is_whole) => Verdict::OnTheWay,
            _ if is_whole => Verdict::Wrong,
            _ if is_in_exec_or_exit(sample) => Verdict::InExecOrExit,
            _ if self.true_patterns().iter().any(|it| matches_inner_part(it, without_pacing(&names))) => Verdict::Cut,
            _ => Verdict::Wrong,
        }
    }

    /// Checks all the samples of a program that ran for [`machine::run_time`] at [`machine::rate`].
    pub fn check(&self, profile: &Profile) -> Result<()> {
        self.check_at_least(profile, machine::least_samples(machine::run_time(), machine::rate()))
    }

    /// No sample has a wrong frame or a false claim to be whole, few are cut, and the shares are as stated.
    pub fn check_at_least(&self, profile: &Profile, least: u64) -> Result<()> {
        let total = profile.total();
        let all = || describe(&profile.samples);
        ensure!(total >= least, "{total} samples, where at least {least} were due:{}", all());

        let mut shown = vec![0; self.chains.len()];
        let mut kernel_shown = false;
        let mut in_exec_or_exit = 0;
        let mut cut = Vec::new();
        let mut wrong = Vec::new();
        for sample in &profile.samples {
            match self.judge(sample) {
                Verdict::Shown(index) => {
                    shown[index] += sample.count();
                    kernel_shown |= self.kernel.is_none_or(|name| sample.kernel.iter().any(|f| glob(name, f.name())));
                }
                Verdict::OnTheWay => {}
                Verdict::InExecOrExit => in_exec_or_exit += sample.count(),
                Verdict::Cut => cut.push(sample),
                Verdict::Wrong => wrong.push(sample),
            }
        }
        let wanted = format!("{:?} ending as {:?}", self.chains, self.ends);
        ensure!(wrong.is_empty(), "these are not {wanted}:{}", describe(wrong));
        let cut_count = cut.iter().map(|sample| sample.count()).sum();
        ensure!(odds::at_most(odds::RARE, cut_count, total), "{cut_count} of {total} are cut:{}", describe(cut));
        let are_few = odds::at_most(self.share_in_exec_or_exit, in_exec_or_exit, total);
        ensure!(are_few, "{in_exec_or_exit} of {total} samples are in exec or exit:{}", all());
        let are_enough = odds::at_least(self.share, shown.iter().sum(), total) && !shown.contains(&0);
        ensure!(are_enough, "only {shown:?} of {total} samples are {wanted}:{}", all());
        ensure!(kernel_shown, "no sample is in the kernel's {:?}:{}", self.kernel, all());
        Ok(())
    }
}

/// The frames outside the function that paces the program, or that function itself if it is the outermost.
fn without_pacing<T: AsRef<str>>(names: &[T]) -> &[T] {
    let pacing = names.iter().position(|name| Step::parse(PACING).admits(name.as_ref()));
    &names[..pacing.map_or(names.len(), |at| at.max(1))]
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::profile::{Frame, Line};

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

    /// Each row is a count, an end reason, the user frames and a kernel frame.
    fn passes(expected: Expected, rows: &[(u64, &str, &str, &str)]) -> bool {
        let frames = |names: &str| {
            let line = |name: &str| Line { function: name.into(), file: String::new(), line: 0 };
            let frame = |name| Arc::new(Frame { address: 0, mapping: None, lines: vec![line(name)] });
            names.split_whitespace().map(frame).collect()
        };
        let sample = |&(count, end, user, kernel): &(u64, &str, &str, &str)| Sample {
            values: vec![count],
            labels: [("unwind".into(), end.into())].into(),
            user: frames(user),
            kernel: frames(kernel),
        };
        let samples = [(400, "complete", "root a b", "")].iter().chain(rows).map(sample).collect();
        expected.check(&Profile { samples, ..Profile::default() }).is_ok()
    }

    #[test]
    fn one_wrong_frame_fails_whatever_the_end_reason() {
        let expected = Expected::chains(&["root a b"]);
        assert!(passes(expected, &[(1, "unreadable-stack", "a b", "")]));
        for end in ["complete", "complete-guessed", "unreadable-stack"] {
            assert!(!passes(expected, &[(1, end, "root b", "")]), "{end}");
        }
        assert!(!passes(expected, &[(1, "complete-guessed", "a b", "")]));
    }

    #[test]
    fn samples_off_the_chain_are_held_to_their_shares() {
        let expected = Expected::chains(&["root a b"]);
        assert!(!passes(expected, &[(5, "unreadable-stack", "a b", "")]));
        assert!(!passes(expected, &[(60, "complete", "root a", "")]));
        assert!(!passes(expected, &[(1, "in-exit", "", "do_exit")]));
        let exiting = expected.share(0.5).in_exec_or_exit(0.01);
        assert!(passes(exiting, &[(10, "in-exit", "", "do_exit")]));
        assert!(!passes(exiting, &[(30, "in-exit", "", "do_exit")]));
        assert!(!passes(exiting, &[(10, "in-exit", "", "vfs_read")]));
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
