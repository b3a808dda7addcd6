use std::collections::{BTreeMap, BTreeSet};

use smallvec::smallvec;

use super::comparison::{Comparison, compare, mark_run, name_alike};
use super::text::{self, Extent};
use super::*;
use crate::profile::{FrameKind, Function, Line, Location, Moment, Profile, Sample, StackId, ValueType};

fn kind(name: &str, unit: &str) -> ValueType {
    ValueType { name: name.into(), unit: unit.into() }
}

/// Frames are parted by spaces, root first. `a>b` is `b` inlined into `a`, and `a@7` is at that line of `a.c`.
fn profile<S: AsRef<str>>(samples: impl IntoIterator<Item = (S, u64)>) -> Profile {
    let mut profile =
        Profile { sample_types: vec![kind("samples", "count")], label_sets: vec![Vec::new()], ..Profile::default() };
    let mut known = BTreeMap::new();
    for (frames, count) in samples {
        let mut stack = StackId::EMPTY;
        for frame in frames.as_ref().split_whitespace() {
            let location = *known.entry(frame.to_owned()).or_insert_with(|| {
                let lines = frame.rsplit('>').map(|call| {
                    let (name, line) = call.split_once('@').unwrap_or((call, "0"));
                    profile.functions.push(Function { name: name.into(), file: "a.c".into(), ..Function::default() });
                    Line { function: profile.functions.len() as u32 - 1, line: line.parse().unwrap() }
                });
                let lines = lines.collect();
                profile.locations.push(Location { kind: FrameKind::Native, mapping: None, address: 0, lines });
                profile.locations.len() as u32 - 1
            });
            stack = profile.stacks.push(stack, location);
        }
        profile.samples.push(Sample { stack, labels: 0, values: smallvec![count] });
    }
    profile
}

fn written(write: impl FnOnce(&mut Vec<u8>) -> std::io::Result<()>) -> String {
    let mut out = Vec::new();
    write(&mut out).unwrap();
    String::from_utf8(out).unwrap()
}

#[test]
fn costs_and_calls_are_those_of_counting_each_sample_once() {
    let mut random = fastrand::Rng::with_seed(1);
    let frames = ["a", "b", "c", "a>b", "b>b>c", "d"];
    let mut stack = || (0..random.usize(..9)).map(|_| frames[random.usize(..6)]).collect::<Vec<_>>().join(" ");
    let samples: Vec<_> = (0..300).map(|index| (stack(), index % 4)).collect();
    let (mut costs, mut calls) = (BTreeMap::<_, (u128, u128)>::new(), BTreeMap::<_, u128>::new());
    for (stack, count) in samples.iter().map(|(stack, count)| (stack, u128::from(*count))) {
        let names: Vec<_> = stack.split([' ', '>']).filter(|name| !name.is_empty()).collect();
        names.last().inspect(|&&name| costs.entry(name).or_default().0 += count);
        names.iter().collect::<BTreeSet<_>>().into_iter().for_each(|&name| costs.entry(name).or_default().1 += count);
        for call in names.windows(2).map(|pair| (pair[0], pair[1])).collect::<BTreeSet<_>>() {
            *calls.entry(call).or_default() += count;
        }
    }
    let graph_of = |samples: &[(String, u64)]| CallGraph::with_calls(&profile(samples.to_vec()), 0);
    for graph in [graph_of(&samples), CallGraph::sum([graph_of(&samples[..99]), graph_of(&samples[99..])].iter())] {
        assert_eq!(graph.whole, 450);
        assert_eq!(graph.functions.iter().map(|it| (&*it.name, (it.own, it.total))).collect::<BTreeMap<_, _>>(), costs);
        for (&(caller, callee), &weight) in &calls {
            assert!(graph.callers(callee).contains(&(caller.into(), weight)), "{caller} {callee}");
            assert!(graph.callees(caller).contains(&(callee.into(), weight)), "{caller} {callee}");
        }
    }
}

#[test]
fn the_tree_indents_at_forks_folds_recursion_and_drops_small_branches() {
    let samples = [("s main a a a>x", 50), ("s main a y z", 20), ("s main b>x", 20), ("s main", 9), ("s other", 1)];
    let expected = "\
samples: 100

total%  total   self%  function
100.0%    100          s
 99.0%     99    9.0%  main
 70.0%     70          ├─ a (recursive)
 50.0%     50   50.0%  │  ├─ x
 20.0%     20          │  └─ y
 20.0%     20   20.0%  │     z
 20.0%     20          └─ b
 20.0%     20   20.0%     x
";
    assert_eq!(written(|out| text::tree(&profile(samples), Extent { min_percent: 2.0, ..Extent::ALL }, out)), expected);
}

#[test]
fn code_without_lines_has_rows_of_its_own() {
    let samples = [("start main@1 f@5>g@9 read", 5), ("start main@1 f@5 f@6", 3), ("main@2>inlined", 2), ("idle", 4)];
    let profile = profile(samples);
    let costs = lines::costs(&profile);
    let found: Vec<_> = costs.iter().map(|it| (&*it.function, it.place.map(|at| at.line), it.own, it.total)).collect();
    let own = [("read", None, 5, 5), ("idle", None, 4, 4), ("f", Some(6), 3, 3), ("inlined", None, 2, 2)];
    let callers = [("main", Some(1), 0, 8), ("f", Some(5), 0, 8), ("g", Some(9), 0, 5), ("main", Some(2), 0, 2)];
    assert_eq!(found, [own, callers].concat());
}

#[test]
fn an_interrupt_is_not_the_own_time_of_the_line_that_it_hit() {
    let mut profile = profile([("main@1", 3), ("main@1 timer", 7)]);
    profile.locations[1].kind = FrameKind::Kernel;
    let costs = lines::costs(&profile);
    let found: Vec<_> = costs.iter().map(|it| (&*it.function, it.own, it.total)).collect();
    assert_eq!(found, [("timer [kernel]", 7, 7), ("main", 3, 10)]);
    assert_eq!(lines::native_without_lines(&profile), 0);
}

#[test]
fn focus_keeps_the_timeline_true_and_names_patterns_that_match_nothing() {
    let mut profile = profile([("main lex", 1), ("main parse>alloc", 2), ("main parse_all", 3), ("main f(int*)", 4)]);
    profile.timeline = (0..4).map(|sample| Moment { time: sample.into(), sample, column: 0, value: 1 }).collect();
    let (wanted, unwanted) = (["^parse", "f(int*)", "[kernel]"].map(Pattern::new), ["x(", "loc$"].map(Pattern::new));
    let idle = Focus { wanted: &wanted, unwanted: &unwanted }.apply(&mut profile);
    assert_eq!(idle.iter().map(|pattern| &pattern.text).collect::<Vec<_>>(), ["[kernel]", "x("]);
    let moments = profile.timeline.iter().map(|it| (it.time, profile.samples[it.sample as usize].values[0]));
    assert_eq!((moments.collect::<Vec<_>>(), profile.samples.len()), (vec![(2, 3), (3, 4)], 2));
}

#[test]
fn every_view_copes_with_100_000_stacks_2_000_deep() {
    let mut profile = profile((0..52).map(|index| (format!("f{index}@{}", index + 1), 0)));
    let mut trunk = StackId::EMPTY;
    for depth in 0..2000 {
        trunk = profile.stacks.push(trunk, depth % 2);
        for leaf in 2..52 {
            let stack = profile.stacks.push(trunk, leaf);
            profile.samples.push(Sample { stack, labels: 0, values: smallvec![1] });
        }
    }
    let graph = CallGraph::with_calls(&profile, 0);
    assert_eq!(graph.callers("f1"), [("f0".into(), 99_950)]);
    assert_eq!(lines::costs(&profile).last().map(|cost| (cost.place.unwrap().line, cost.total)), Some((2, 99_950)));
    let tree = written(|out| text::tree(&profile, Extent::ALL, out));
    assert_eq!(tree.lines().count(), 3 + 102_000);
    assert!(tree.lines().all(|line| line.chars().count() < 140));
    assert_eq!(changed(&compare(&profile, &profile)), []);
}

/// The functions that changed, with the growth of their totals in percent.
fn changed(comparison: &Comparison) -> Vec<(&str, f64)> {
    let real = comparison.functions.iter().filter(|function| function.is_real());
    real.map(|function| (&*function.name, (100.0 * function.total.growth).round())).collect()
}

fn check(stacks: &[&str], before: &[u64], after: &[u64], expected: &[(&str, f64)]) {
    let [before, after] = [before, after].map(|counts| profile(stacks.iter().zip(counts.iter().copied())));
    assert_eq!(changed(&compare(&before, &after)), expected);
}

#[test]
fn only_the_function_that_changed_is_named_whatever_the_totals() {
    let three = ["f", "g", "h"];
    check(&three, &[4000, 3000, 3000], &[12_000, 9000, 9000], &[]);
    check(&three, &[4000, 3000, 3000], &[4800, 3000, 3000], &[("f", 20.0)]);
    check(&three, &[4000, 3000, 3000], &[2400, 1500, 1500], &[("f", 20.0)]);
    check(&three, &[4000, 3000, 3000], &[6000, 9000, 9000], &[("f", -50.0)]);
    check(&three, &[40, 30, 30], &[48, 30, 30], &[]);
    check(&three, &[0, 3000, 3000], &[100, 3000, 3000], &[("f", f64::INFINITY)]);
    check(&["f leaf", "g leaf", "h leaf"], &[2000, 4000, 4000], &[2600, 4000, 4000], &[("f", 30.0)]);
    check(
        &["main f", "init g", "init h"],
        &[9800, 100, 100],
        &[9800, 0, 0],
        &[("g", -100.0), ("h", -100.0), ("init", -100.0)],
    );
}

#[test]
fn a_new_wrapper_leaves_the_functions_under_it_unchanged() {
    let (before, after) = ([("a f", 5000), ("a g", 5000)], [("b f", 5000), ("c g", 5000)]);
    let comparison = compare(&profile(before), &profile(after));
    assert_eq!(changed(&comparison), [("a", -100.0), ("b", f64::INFINITY), ("c", f64::INFINITY)]);
}

#[test]
fn of_two_functions_the_one_whose_amount_moved_is_named_or_else_the_one_that_grew() {
    check(&["f", "g"], &[7500, 2500], &[9000, 2500], &[("f", 20.0)]);
    check(&["f", "g"], &[7500, 2500], &[7500, 1250], &[("g", -50.0)]);
    check(&["f", "g"], &[7500, 2500], &[7826, 2174], &[("f", 20.0)]);
    check(&["f", "g"], &[15_000, 5000], &[9000, 2500], &[("f", 20.0)]);
}

/// Draws from 200 functions, whose shares fall off as real ones do. Waits differ in length within and between them.
fn draw(random: &mut fastrand::Rng, samples: usize, are_waits: bool) -> Profile {
    let mut profile = profile((0..200).map(|index| (format!("main g{} f{index}", index % 7), 0)));
    profile.sample_types.push(kind("off-cpu", "nanoseconds"));
    profile.default_sample_type = 1;
    profile.samples.iter_mut().for_each(|sample| sample.values.push(0));
    for _ in 0..samples {
        let index = 200f64.powf(random.f64()) as usize - 1;
        let wait = -(1.0 - random.f64()).ln() * [1e5, 1e6, 1e7][index % 3];
        let values = &mut profile.samples[index].values;
        (values[0], values[1]) = (values[0] + 1, values[1] + if are_waits { wait as u64 } else { 1_000_000 });
    }
    profile
}

#[test]
fn runs_of_one_program_seldom_differ_though_hundreds_of_functions_are_compared() {
    let mut random = fastrand::Rng::with_seed(2);
    for (sizes, are_waits) in [([3000, 3000], false), ([200, 8000], false), ([3000, 3000], true)] {
        let mut differs = || {
            let [before, after] = sizes.map(|samples| draw(&mut random, samples, are_waits));
            !changed(&compare(&before, &after)).is_empty()
        };
        let alarms = (0..100).filter(|_| differs()).count();
        assert!(alarms <= 3, "{alarms} of 100, with {sizes:?} and waits {are_waits}");
    }
}

#[test]
fn a_function_that_differs_between_runs_of_one_side_has_to_change_by_more() {
    let runs = |counts: &[[u64; 4]]| {
        let mut merger = crate::import::Merger::default();
        for (run, counts) in counts.iter().enumerate() {
            let mut profile = profile(["fickle", "steady", "g", "h"].into_iter().zip(*counts));
            mark_run(&mut profile, run);
            merger.add(profile).unwrap();
        }
        merger.finish()
    };
    let before = runs(&[[300, 3000, 4000, 4000], [900, 3000, 4000, 4000], [400, 3000, 4000, 4000]]);
    let after = runs(&[[1100, 3600, 4000, 4000], [400, 3600, 4000, 4000], [900, 3600, 4000, 4000]]);
    let comparison = compare(&before, &after);
    assert_eq!((changed(&comparison), comparison.runs), (vec![("steady", 16.0)], [3, 3]));
    let sums = [[1600, 9000, 12_000, 12_000], [2400, 10_800, 12_000, 12_000]].map(|sum| runs(&[sum]));
    assert_eq!(changed(&compare(&sums[0], &sums[1])), [("steady", 20.0), ("fickle", 50.0)]);
}

#[test]
fn one_long_wait_proves_nothing_even_among_many_samples_of_another_event() {
    let waits = |long: u64| {
        let mut profile = profile([("poll", 1000), ("read", 1000), ("lock", 5001)]);
        profile.sample_types.extend([kind("cpu", "nanoseconds"), kind("off-cpu", "nanoseconds")]);
        (profile.default_sample_type, profile.period_type, profile.period) = (2, kind("cpu", "nanoseconds"), 1000);
        let values = [[0, 1_000_000_000], [0, 1_000_000_000], [5_000_000, long]];
        profile.samples.iter_mut().zip(values).for_each(|(sample, values)| sample.values.extend(values));
        profile
    };
    assert_eq!(changed(&compare(&waits(1_000_000), &waits(3_000_000_000))), []);
}

#[test]
fn code_without_names_is_compared_by_its_file() {
    let mut before = profile([("main app+0x10", 500), ("main 0x7f00", 500), ("main to_0xff", 500)]);
    let mut after = profile([("main app+0x40", 500), ("main 0x7e00", 500), ("main to_0xff", 500)]);
    name_alike([&mut before, &mut after]);
    let comparison = compare(&before, &after);
    let names: Vec<_> = comparison.functions.iter().map(|function| &*function.name).collect();
    assert_eq!(names, ["[unnamed in app]", "[unnamed]", "to_0xff", "main"]);
}
