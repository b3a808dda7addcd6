//! Go programs: goroutine stacks, and the runtime's ways to and from the system stack, signal handlers and C.

use anyhow::{Result, ensure};
use stackslice_tests::chain::{is_in_exec_or_exit, matches};
use stackslice_tests::harness::Need::{self, FullTier, OncePerArch, Privileges, Program};
use stackslice_tests::harness::Test;
use stackslice_tests::profile::{Profile, Sample, describe};
use stackslice_tests::profiler::Recorder;
use stackslice_tests::{machine, odds, programs, test};

const PURE: &[&str] = &["go-1.19-stripped", "go-1.26-stripped"];
const WITH_C: &[&str] = &["go-1.19-cgo-pie", "go-1.26-cgo"];
const ALL: &[&str] = &["go-1.19-stripped", "go-1.26-stripped", "go-1.19-cgo-pie", "go-1.26-cgo"];

/// Where a signal handler returns to.
const TRAMPOLINE: &str = "*sigreturn*|__restore_rt|libc.so.6+*";
/// Short names for parts of chains. Go's compiler puts a wrapper of the same name around some assembly functions.
const PARTS: &[(&str, &str)] = &[
    ("GO", "runtime.goexit runtime.main main.main"),
    ("WRAPPER", "runtime.goexit main.*.func*|main.*.gowrap*"),
    ("INTO_C", "main._Cfunc_* runtime.cgocall runtime.asmcgocall+ _cgo_*_Cfunc_*?"),
    ("BACK", "c_call_back calledBack crosscall2 runtime.cgocallback runtime.cgocallbackg+ CALLED"),
    ("CALLED", "runtime.cgocallbackg1 _cgoexp_*_calledBack main.calledBack?"),
    ("PANIC", "runtime.panicmem? runtime.gopanic runtime.runOpenDeferFrame? runtime.deferCallSave?"),
    ("VDSO", "*clock_gettime*|*vdso*+"),
    ("TRAMPOLINE", TRAMPOLINE),
];

/// Where the stacks of the runtime's own threads and goroutines begin, and those of a program that is starting.
const RUNTIME_ROOTS: &str = "runtime.goexit|runtime.mcall|runtime.morestack|runtime.mstart|runtime.rt0_go|_rt0_*|*clone*|_start|libc.so.6+*|ld-linux*";
/// What can follow any frame: preemption, a signal, or the bookkeeping at each step of a crossing between Go and C.
const INTERRUPTIONS: [&str; 2] =
    ["runtime.asyncPreempt|runtime.morestack*|runtime.cgocall*|runtime.*_g|_cgo_*", TRAMPOLINE];

struct Scenario {
    name: &'static str,
    programs: &'static [&'static str],
    /// Each must occur. A sample may also stop part of the way along one.
    chains: &'static [&'static str],
    /// Where the program spends the rest of its time.
    others: &'static [&'static str],
    setup: Setup,
    /// The least share of the time that has the program's own functions on the stack. The runtime's threads take the rest.
    own_share: f64,
}

/// How a scenario is recorded.
#[derive(Clone, Copy)]
struct Setup {
    /// In multiples of the usual time.
    length: u32,
    is_on_one_cpu: bool,
    /// Its stacks are thousands of frames deep, and a busy machine must not cut them for want of room.
    is_deep: bool,
    /// The BPF program has to find several stacks, so each kernel runs it.
    is_on_each_kernel: bool,
}

const PLAIN: Setup = Setup { length: 1, is_on_one_cpu: false, is_deep: false, is_on_each_kernel: false };
const USUAL: Scenario = Scenario { name: "", programs: &[], chains: &[], others: &[], setup: PLAIN, own_share: 0.9 };

const SCENARIOS: &[Scenario] = &[
    Scenario {
        name: "calls",
        programs: ALL,
        chains: &["GO main.calls main.outer main.spin"],
        others: &["GO main.calls main.outer runtime.duffzero|runtime.memclr*"],
        ..USUAL
    },
    Scenario {
        name: "recursion",
        programs: PURE,
        chains: &["GO main.recursion main.descend{2000} main.spin"],
        others: &["GO main.recursion main.descend+"],
        setup: Setup { is_deep: true, ..PLAIN },
        ..USUAL
    },
    Scenario {
        name: "clock",
        programs: ALL,
        chains: &[
            "GO main.clock time.Now time.*Now? time.now+ runtime.walltime? VDSO",
            "GO main.clock time.Since time.runtimeNano? runtime.nanotime? runtime.nanotime1+ VDSO",
        ],
        others: &[
            "GO main.clock time.*+ runtime.nanotime? runtime.nanotime1? VDSO",
            "GO main.clock time.*+ runtime.nanotime*?",
        ],
        // The rarer of the two ways to the clock has 3% of the time, and must be seen.
        setup: Setup { length: 2, is_on_each_kernel: true, ..PLAIN },
        ..USUAL
    },
    Scenario {
        name: "system",
        programs: PURE,
        chains: &[
            "GO main.system runtime.ReadMemStats runtime.systemstack runtime.ReadMemStats.func1 runtime.readmemstats_m ...",
        ],
        others: &["GO main.system runtime.ReadMemStats ..."],
        // It stops the world without pause. On two CPUs, much of its CPU time is then waking the other, which ticks miss.
        setup: Setup { is_on_one_cpu: true, ..PLAIN },
        // Each time that the world is started again, the runtime's monitor thread is woken.
        own_share: 0.6,
    },
    Scenario {
        name: "growth",
        programs: PURE,
        chains: &["WRAPPER main.grow main.descend+ runtime.morestack runtime.newstack runtime.copystack ..."],
        others: &[
            "WRAPPER main.grow main.descend+ main.spin?",
            "WRAPPER main.grow runtime.chansend1 ...",
            "GO main.growth runtime.* ...",
        ],
        setup: Setup { is_deep: true, ..PLAIN },
        ..USUAL
    },
    Scenario {
        name: "signals",
        programs: ALL,
        chains: &[
            "GO main.signals syscall.Tgkill syscall.RawSyscall syscall.RawSyscall6? *.Syscall6+ TRAMPOLINE runtime.sigtramp|runtime.cgoSigtramp ...",
        ],
        others: &["GO main.signals syscall.*|runtime.LockOSThread ..."],
        setup: Setup { is_on_each_kernel: true, ..PLAIN },
        ..USUAL
    },
    Scenario {
        name: "fault",
        programs: PURE,
        chains: &["GO main.fault main.load runtime.sigpanic PANIC main.rescue main.spin"],
        others: &[
            "GO main.fault main.load runtime.sigpanic|runtime.sigpanic0 ...",
            "GO main.fault runtime.deferreturn",
        ],
        ..USUAL
    },
    Scenario {
        name: "neighbours",
        programs: PURE,
        chains: &["WRAPPER main.left main.leftWork main.spin", "WRAPPER main.right main.spin"],
        others: &["WRAPPER main.left|main.right sync.*|runtime.* ...", "GO main.neighbours sync.*|runtime.* ..."],
        ..USUAL
    },
    Scenario { name: "cgo", programs: WITH_C, chains: &["GO main.intoC INTO_C c_outer c_spin"], others: &[], ..USUAL },
    Scenario {
        name: "callback",
        programs: WITH_C,
        chains: &[
            "GO main.throughC INTO_C BACK INTO_C BACK main.spin",
            "GO main.throughC INTO_C BACK INTO_C BACK INTO_C c_outer c_spin",
        ],
        others: &[],
        ..USUAL
    },
    Scenario {
        name: "thread",
        programs: WITH_C,
        chains: &["THREAD c_thread BACK main.spin", "THREAD c_thread BACK INTO_C c_outer c_spin"],
        others: &["GO main.fromCThread INTO_C c_start_thread ..."],
        setup: Setup { is_on_each_kernel: true, ..PLAIN },
        ..USUAL
    },
    Scenario {
        name: "crossings",
        programs: WITH_C,
        chains: &["GO main.crossings INTO_C c_call_back calledBack crosscall2 runtime.cgocallback runtime.*+"],
        others: &[
            "GO main.crossings INTO_C BACK",
            "GO main.crossings INTO_C c_nothing",
            "GO main.crossings INTO_C c_call_back calledBack _cgo_*|*pthread*|*mutex* ...",
        ],
        ..USUAL
    },
];

pub fn tests() -> Vec<Test> {
    let mut tests = vec![test!(a_stripped_program_has_lines_and_inlined_calls, Privileges, Program(PURE[1]))];
    for scenario in SCENARIOS {
        tests.extend(scenario.programs.iter().map(|&program| {
            let name = format!("go::{}::{program}", scenario.name);
            Test::new(name, &needs(scenario.setup, program), move || scenario.check(program))
        }));
    }
    tests.extend(ALL.iter().map(|&program| {
        let name = format!("go::a_busy_service_has_complete_stacks::{program}");
        Test::new(name, &needs(PLAIN, program), move || a_busy_service_has_complete_stacks(program))
    }));
    tests
}

fn needs(setup: Setup, program: &'static str) -> Vec<Need> {
    let on_each_kernel = program == WITH_C[1] && setup.is_on_each_kernel;
    let mut needs = vec![Privileges, Program(program)];
    needs.extend((!on_each_kernel).then_some(OncePerArch));
    needs.extend(program.starts_with("go-1.19").then_some(FullTier));
    needs
}

fn record(program: &str, scenario: &str, setup: Setup) -> Result<Profile> {
    let cpu_time = machine::run_time() * setup.length;
    let mut command = programs::command(program)?;
    command.args([scenario, &cpu_time.as_millis().to_string()]);
    command.envs(setup.is_on_one_cpu.then_some(("GOMAXPROCS", "1")));
    let rate = if setup.is_deep && machine::in_guest() { 299 } else { machine::rate() };
    let mut profile =
        Recorder::new()?.rate(rate).args(setup.is_deep.then_some("--ring-size=64MiB")).launch(&command)?.profile;
    // There is no Go program yet, or no longer.
    profile.samples.retain(|sample| !is_in_exec_or_exit(sample));
    let due = cpu_time.as_secs_f64() * f64::from(rate);
    ensure!(profile.total() as f64 > due / 2.0, "{} samples, where {due} were due", profile.total());
    Ok(profile)
}

impl Scenario {
    fn check(&self, program: &str) -> Result<()> {
        let profile = record(program, self.name, self.setup)?;
        let expand =
            |pattern: &&str| PARTS.iter().fold(pattern.to_string(), |text, (part, long)| text.replace(part, long));
        let chains: Vec<_> = self.chains.iter().map(expand).collect();
        let mut right: Vec<_> =
            self.others.iter().chain(&["GO main.cpuTime|runtime.mapaccess*|strconv.* ..."]).map(expand).collect();
        right.extend(chains.iter().cloned());
        let right: Vec<_> = right.iter().flat_map(|pattern| beginnings(pattern)).collect();

        let total = profile.total();
        // The program's own samples are the most and the deepest, so they are judged only once.
        let (own, others) = profile.partition(|sample| judge(sample, &right) == Verdict::Own);
        let having = |wanted| others.partition(|sample| judge(sample, &right) == wanted).0;
        let wrong = having(Verdict::Wrong);
        ensure!(wrong.samples.is_empty(), "none of {right:#?}:{}", describe(&wrong.samples));
        for (verdict, share) in [(Verdict::Unlisted, odds::RARE), (Verdict::Cut, odds::RARE), (Verdict::Mixed, 0.01)] {
            let these = having(verdict);
            let count = these.total();
            ensure!(
                odds::at_most(share, count, total),
                "{count} of {total} are {verdict:?}:{}",
                describe(&these.samples)
            );
        }
        let all = describe(&profile.samples);
        ensure!(
            odds::at_least(self.own_share, own.total(), total),
            "{} of {total} are the program's:{all}",
            own.total()
        );
        for chain in &chains {
            ensure!(own.count(|sample| matches(chain, &sample.names())) > 0, "no sample is {chain}:{all}");
        }
        Ok(())
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Verdict {
    /// A listed chain, perhaps interrupted.
    Own,
    /// A stack of the runtime's that begins where those do.
    Runtime,
    /// The program's frames, if any, are right, but the runtime's take a way that no list here has.
    Unlisted,
    Cut,
    /// See [`may_have_mixed_registers`].
    Mixed,
    Wrong,
}

fn judge(sample: &Sample, right: &[&str]) -> Verdict {
    if sample.end() != "complete" {
        return if may_have_mixed_registers(sample) { Verdict::Mixed } else { Verdict::Cut };
    }
    let names = sample.names();
    let is_own = |name: &&str| name.starts_with("c_") || name.starts_with("main.") && !name.contains(".init");
    let Some(last_own) = names.iter().rposition(is_own) else {
        let is_rooted = names.first().is_some_and(|root| matches(RUNTIME_ROOTS, &[root]));
        return if is_rooted { Verdict::Runtime } else { Verdict::Unlisted };
    };
    let is_listed_up_to = |end: usize| right.iter().any(|pattern| matches(pattern, &names[..end]));
    let is_interruption = |&at: &usize| INTERRUPTIONS.iter().any(|pattern| matches(pattern, &[names[at]]));
    if is_listed_up_to(names.len()) || (last_own + 1..names.len()).filter(is_interruption).any(is_listed_up_to) {
        Verdict::Own
    } else if is_listed_up_to(last_own + 1) {
        Verdict::Unlisted
    } else {
        Verdict::Wrong
    }
}

/// The kernel replaces the saved registers one by one as it enters or leaves a handler. In between they describe no
/// stack, and a program that does nothing but signal itself spends up to 1% of its time there.
fn may_have_mixed_registers(sample: &Sample) -> bool {
    let is_switching = |name| matches("do_notify_resume|arch_do_signal_or_restart|*sys_rt_sigreturn", &[name]);
    sample.end() == "corrupt-stack" && sample.kernel.iter().any(|frame| is_switching(frame.name()))
}

/// The pattern, and each part of it from the root.
fn beginnings(pattern: &str) -> impl Iterator<Item = &str> {
    pattern.match_indices(' ').map(|(end, _)| &pattern[..end]).chain([pattern])
}

fn a_busy_service_has_complete_stacks(program: &str) -> Result<()> {
    let profile = record(program, "service", Setup { length: 4, ..PLAIN })?;
    let is_cut = |sample: &Sample| sample.end() != "complete";
    let cut = profile.samples.iter().filter(|sample| is_cut(sample));
    ensure!(
        odds::at_most(odds::RARE, profile.count(is_cut), profile.total()),
        "of {}:{}",
        profile.total(),
        describe(cut)
    );
    let has = |sample: &Sample, name| sample.names().contains(&name);
    let rooted = profile.count(|sample| matches("runtime.goexit main.service.* main.handle ...", &sample.names()));
    let working = profile.count(|sample| !is_cut(sample) && has(sample, "main.handle"));
    ensure!(working > 0 && rooted == working, "{rooted} of {working} start right:{}", describe(&profile.samples));
    Ok(())
}

fn a_stripped_program_has_lines_and_inlined_calls() -> Result<()> {
    let profile = record(PURE[1], "calls", PLAIN)?;
    let source = include_str!("../programs/go/main.go");
    let line_of = |text| (1..).zip(source.lines()).find(|(_, line)| line.contains(text)).map(|(number, _)| number);
    let expected = [("main.calls", line_of("\tinlined(i)")), ("main.inlined", line_of("func inlined("))];
    let mut callers = profile.samples.iter().flat_map(|sample| sample.user.windows(2));
    let found = callers.find_map(|pair| (pair[1].name() == "main.outer").then(|| &pair[0].lines));
    let lines: Vec<_> = found.into_iter().flatten().collect();
    ensure!(lines.iter().map(|line| (&*line.function, Some(line.line))).eq(expected), "{lines:?}");
    ensure!(lines.iter().all(|line| line.file.ends_with("/main.go")), "{lines:?}");
    Ok(())
}
