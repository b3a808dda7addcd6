//! The hard cases for an unwinder: each is a program, and the chains that it has by construction.

use std::process::Command;
use std::time::Duration;

use anyhow::Result;

use crate::chain::Expected;
use crate::machine::Arch;
use crate::programs;

#[derive(Debug)]
pub struct Case {
    pub name: &'static str,
    /// A row of [`programs::ALL`].
    pub program: &'static str,
    pub arguments: &'static [&'static str],
    /// What stackslice is given beyond its defaults.
    pub options: &'static [&'static str],
    /// Whether its stack is so large that a test samples it at a lower rate, and into a larger ring.
    pub heavy: bool,
    /// Whether it tries what the kernel or the BPF program does, so that every guest runs it.
    pub on_each_kernel: bool,
    /// Whether it is about the C library, the loader or the vDSO, and so stays out of the [corpus](crate::corpus).
    pub needs_c_library: bool,
    pub expected: Expected,
}

impl Case {
    const fn new(name: &'static str, program: &'static str, expected: Expected) -> Self {
        Self {
            name,
            program,
            arguments: &[],
            options: &[],
            heavy: false,
            on_each_kernel: false,
            needs_c_library: false,
            expected,
        }
    }

    const fn arguments(self, arguments: &'static [&'static str]) -> Self {
        Self { arguments, ..self }
    }

    const fn options(self, options: &'static [&'static str]) -> Self {
        Self { options, ..self }
    }

    const fn heavy(self) -> Self {
        Self { heavy: true, ..self }
    }

    const fn each_kernel(self) -> Self {
        Self { on_each_kernel: true, ..self }
    }

    const fn with_c_library(self) -> Self {
        Self { needs_c_library: true, ..self }
    }

    /// The program, set to use this much CPU time.
    pub fn command(&self, cpu_time: Duration) -> Result<Command> {
        let mut command = programs::command(self.program)?;
        command.args(self.arguments).env("PACE_MS", cpu_time.as_millis().to_string());
        Ok(command)
    }

    /// Whether a chain of user frames is right: root first, without inlined calls or a marker of truncation.
    pub fn judge(&self, names: &[impl AsRef<str>]) -> bool {
        self.expected.admits(names)
    }

    /// Whether the right result is a whole stack, so that other profilers can be held to it too.
    pub fn is_whole(&self) -> bool {
        self.expected.ends.iter().all(|end| end.starts_with("complete"))
    }
}

const fn chains(chains: &'static [&'static str]) -> Expected {
    Expected::chains(chains)
}

/// What `chain.c` does.
pub const CHAIN: Expected = chains(&["MAIN outer middle leaf"]);

/// For stacks that pass through code without unwind tables.
const WHOLE: &[&str] = &["complete", "complete-guessed"];
/// The vDSO of aarch64 has no unwind tables.
const THROUGH_VDSO: &[&str] = if matches!(Arch::HOST, Arch::Aarch64) { WHOLE } else { &["complete"] };

/// musl's start-up code has no unwind tables, and makes tail calls.
const MUSL: Expected = chains(&["_start? *? * main outer middle leaf"]).ends(WHOLE);
// The frame before a handler is the kernel's or the C library's trampoline.
const HANDLER: Expected = chains(&["MAIN outer trap * handler leaf"]);
const NESTED: Expected = chains(&["MAIN outer trap * first_handler trap * handler leaf"]);
const EDGES: Expected =
    chains(&["MAIN spin first", "MAIN spin first second", "MAIN spin first second third"]).share(0.75);
const EXPRESSION: Expected = chains(&["MAIN by_expression leaf"]);
const CORRUPT: Expected = chains(&["victim leaf"]).ends(&["corrupt-stack"]);

#[rustfmt::skip]
pub const ALL: &[Case] = &[
    Case::new("no_frame_pointers", "chain", CHAIN).each_kernel(),
    Case::new("cpp", "shapes",
        chains(&["MAIN shapes::measure* shapes::Circle::area* *shapes::integrate<double>*"])).with_c_library(),
    Case::new("rust", "traits",
        chains(&["MAIN std::rt::lang_start_internal ... traits::main traits::outer *Count*Job>::run traits::leaf*"]))
        .with_c_library(),
    Case::new("static_executable", "chain-static", CHAIN),
    Case::new("non_pie", "chain-non-pie", CHAIN),
    Case::new("musl", "chain-musl", MUSL).with_c_library(),
    Case::new("musl_static", "chain-musl-static", MUSL).with_c_library(),
    Case::new("entry_point_that_jumps", "tail-start", chains(&["last_stage leaf"])).with_c_library(),
    Case::new("no_eh_frame_hdr", "chain-no-header", CHAIN),
    Case::new("only_debug_frame", "chain-debug-frame", CHAIN),
    Case::new("eh_frame_and_debug_frame", "both-tables", CHAIN),
    Case::new("linked_by_gold", "chain-gold", CHAIN),
    Case::new("linked_by_lld", "chain-lld", CHAIN),
    Case::new("linked_by_mold", "chain-mold", CHAIN),
    Case::new("offset_differs_from_address", "chain-moved-text", CHAIN),
    Case::new("segments_share_a_page", "chain-shared-page", CHAIN),
    Case::new("linked_for_16k_pages", "chain-16k", CHAIN),
    Case::new("linked_for_64k_pages", "chain-64k", CHAIN),
    Case::new("signed_return_addresses", "chain-signed", CHAIN),
    Case::new("signed_leaf_with_b_key", "chain-signed-leaf", CHAIN),

    Case::new("two_thousand_frames", "recursion", chains(&["MAIN descend{2000} leaf"]))
        .arguments(&["2000", "8"]).heavy(),
    Case::new("stack_of_over_1_mib", "recursion", chains(&["MAIN descend{1100} leaf"]))
        .arguments(&["1100", "1000"]).heavy().each_kernel(),
    Case::new("stack_of_3_mib_within_a_raised_limit", "recursion", chains(&["MAIN descend{3000} leaf"]))
        .arguments(&["3000", "1000"]).options(&["--max-stack", "4MiB"]).heavy(),
    Case::new("stack_past_the_default_limit", "recursion",
        chains(&["descend{1900} descend+ leaf"]).ends(&["stack-limit"])).arguments(&["3000", "1000"]).heavy(),
    Case::new("stack_past_a_lowered_limit", "recursion", chains(&["descend{50} descend+ leaf"]).ends(&["stack-limit"]))
        .arguments(&["200", "1000"]).options(&["--max-stack", "64KiB"]).each_kernel(),
    Case::new("untouched_stack_pages", "untouched", chains(&["MAIN outer_buffer inner_buffer leaf"]))
        .heavy().each_kernel(),

    Case::new("signal_handler", "handler", HANDLER).each_kernel(),
    Case::new("signal_handler_on_alternate_stack", "handler-alternate", HANDLER),
    Case::new("nested_signal_handlers", "handler-nested", NESTED),
    Case::new("nested_signal_handlers_on_alternate_stack", "handler-nested-alternate", NESTED).each_kernel(),
    Case::new("signal_during_a_system_call", "raise", chains(&["MAIN outer syscall * handler leaf"])
        .on_the_way(&["MAIN outer syscall *", "MAIN outer *plt*"])).each_kernel(),

    Case::new("realigned_frame_and_alloca", "realigned",
        chains(&["MAIN realigned variable leaf", "MAIN realigned leaf"])),
    Case::new("stack_probe_loop", "probe", chains(&["MAIN outer probing"]).on_the_way(&["MAIN outer"]).share(0.85)),
    Case::new("cfa_in_another_register", "cfa-register", chains(&["MAIN in_register overwrites leaf"])),
    Case::new("cfa_by_expression", "cfa-expression", EXPRESSION),
    Case::new("rule_reads_constant_data", "cfa-expression", EXPRESSION).arguments(&["constant"]),
    Case::new("rule_reads_the_heap", "cfa-expression",
        chains(&["by_expression leaf"]).on_the_way(&["MAIN"]).ends(&["unreadable-stack"])).arguments(&["heap"]),
    Case::new("plt_stub", "plt", chains(&["MAIN caller abs@plt|plt+0x*", "MAIN caller abs|*_abs", "MAIN caller"]))
        .with_c_library(),
    Case::new("lazy_binding", "lazy", chains(&["MAIN caller _dl_runtime_resolve|ld-linux* ..."])
        .on_the_way(&["MAIN caller *plt*|lazy+0x*|abs|*_abs"]).share(0.9)).with_c_library(),
    Case::new("first_and_last_instructions", "edges", EDGES),
    Case::new("first_and_last_instructions_with_frame_pointers", "edges-framed", EDGES),
    Case::new("red_zone", "red-zone", chains(&["MAIN variable in_red_zone"])),
    Case::new("call_as_last_instruction", "last-call", chains(&["MAIN ends_in_call never_returns leaf"])),

    Case::new("vdso", "vdso", chains(&["MAIN ask_time *clock_gettime* *clock_gettime*|*vdso* *vdso*?"])
        .on_the_way(&["MAIN ask_time *plt*|vdso+0x*"]).ends(THROUGH_VDSO).share(0.6)).each_kernel().with_c_library(),
    Case::new("system_call", "system-call",
        chains(&["MAIN reader *read"]).on_the_way(&["MAIN reader *plt*"]).under_kernel("vfs_read")).each_kernel(),
    Case::new("page_fault", "page-fault",
        chains(&["MAIN toucher", "MAIN *madvise"]).on_the_way(&["MAIN *plt*"]).under_kernel("handle_mm_fault"))
        .each_kernel(),
    Case::new("vfork", "vfork", chains(&["MAIN spawn *vfork", "MAIN spawn *waitpid? *wait4"])
        .on_the_way(&["MAIN spawn _exit|_Exit"]).under_kernel("kernel_clone")
        .share(0.5).in_exec_or_exit(0.2)).each_kernel(),
    Case::new("clone", "clone", chains(&["MAIN spawn *pthread_create* create_thread *clone_internal? *clone*"])
        .on_the_way(&["MAIN spawn *pthread_create*|*pthread_join|*pthread_clockjoin_ex ...",
            "*clone*|thread_start", "*clone*|thread_start start_thread ..."])
        .under_kernel("kernel_clone").share(0.25).in_exec_or_exit(0.15)).each_kernel().with_c_library(),
    Case::new("execve", "execve",
        chains(&["MAIN attempt *execve"]).on_the_way(&["MAIN attempt? *plt*|__errno_location"]).under_kernel("*execve*"))
        .each_kernel(),

    Case::new("fibers", "fibers", chains(&["*? low_fiber low_leaf", "*? high_fiber high_leaf"])
        .on_the_way(&["MAIN", "MAIN *swapcontext|*plt*", "*? low_fiber|high_fiber *swapcontext|*plt*"]))
        .each_kernel().with_c_library(),
    Case::new("coroutine", "coroutine", chains(&["enter body leaf"])),
    Case::new("stack_in_two_segments", "segment", chains(&["MAIN outer on_segment body leaf"])).each_kernel(),
    Case::new("return_probes", "return-probe", chains(&["MAIN outer middle leaf"]).on_the_way(&["THREAD pace ..."]))
        .each_kernel().with_c_library(),
    Case::new("assembly_without_tables", "no-tables", chains(&["MAIN outer framed callback leaf"]).ends(WHOLE))
        .arguments(&["file"]),
    Case::new("jit_with_frame_pointers", "no-tables",
        chains(&["MAIN outer * callback leaf"]).ends(&["complete-guessed"])).arguments(&["jit"]),
    Case::new("jit_without_frame_pointers", "no-tables",
        chains(&["* callback leaf"]).on_the_way(&["MAIN outer?"]).ends(&["no-unwind-info"])).arguments(&["bare"]),
    Case::new("return_address_of_zero", "corrupt", CORRUPT).arguments(&["0"]),
    Case::new("return_address_overwritten", "corrupt", CORRUPT).arguments(&["0x4141414141414141"]),
    Case::new("cycle_of_frames", "corrupt", chains(&["victim? victim leaf"]).ends(&["corrupt-stack"])),
    Case::new("process_of_32_bits", "chain-32-bit", chains(&["leaf"]).on_the_way(&["*"])
        .ends(&["unsupported-architecture"])).each_kernel(),
];
