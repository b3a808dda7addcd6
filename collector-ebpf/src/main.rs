//! The BPF programs: one takes samples, and the others follow the target's forks, execs and exits.

#![no_std]
#![no_main]
#![feature(asm_experimental_arch)]

/// A field of the configuration. The read is volatile because the loader changes the value.
macro_rules! config {
    ($($field:ident).+) => {
        $crate::constant(&$crate::CONFIG.$($field).+)
    };
}

mod arch;
mod cgroup;
mod copy;
mod goroutine;
mod memory;
mod notice;
mod ring;
mod sample;
mod stack;
mod target;
#[path = "../../collector/src/source/live/wire.rs"]
mod wire;

use aya_ebpf::macros::{perf_event, raw_tracepoint};
use aya_ebpf::programs::{PerfEventContext, RawTracePointContext};

#[unsafe(no_mangle)]
// SAFETY: `Config` holds only integers.
static CONFIG: wire::Config = unsafe { core::mem::zeroed() };

#[inline(always)]
fn constant<T: Copy>(field: &'static T) -> T {
    // SAFETY: a reference is valid for reads.
    unsafe { core::ptr::read_volatile(field) }
}

/// Returns zero, so that perf writes no sample of its own.
#[perf_event]
fn on_sample(context: PerfEventContext) -> u32 {
    // Not the kernel's own figure: some add the ticks that were missed, which is time stolen from the program.
    sample::take(&context, config!(period).into());
    0
}

#[raw_tracepoint(tracepoint = "sched_process_fork")]
fn on_fork(context: RawTracePointContext) -> u32 {
    target::inherit(context.arg(0), context.arg(1));
    0
}

/// For `sched_prepare_exec` and `sched_process_exit`.
#[raw_tracepoint]
fn on_parting(_: RawTracePointContext) -> u32 {
    sample::copy_before_parting();
    0
}

#[raw_tracepoint(tracepoint = "sched_process_exec")]
fn on_exec(_: RawTracePointContext) -> u32 {
    notice::arguments();
    0
}

#[raw_tracepoint(tracepoint = "sched_process_exit")]
fn on_exit(_: RawTracePointContext) -> u32 {
    notice::exit_status();
    0
}

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier refuses a program that can get here.
    loop {}
}
