//! Asks the kernel for the name of one of its addresses. It is attached to nothing: userspace runs it.

#![no_std]
#![no_main]

use aya_ebpf::helpers::generated::bpf_snprintf;
use aya_ebpf::macros::{map, raw_tracepoint};
use aya_ebpf::maps::Array;
use aya_ebpf::programs::RawTracePointContext;

/// `KSYM_NAME_LEN`.
const LONGEST: usize = 512;

#[map]
static NAME: Array<[u8; LONGEST]> = Array::with_max_entries(1, 0);
static FORMAT: [u8; 4] = *b"%ps\0";

#[raw_tracepoint]
fn name_address(context: RawTracePointContext) -> u32 {
    let mut address: u64 = context.arg(0);
    if let Some(name) = NAME.get_ptr_mut(0) {
        // SAFETY: the buffer is as long as stated, and the format takes the one argument that is given.
        unsafe { bpf_snprintf(name.cast(), LONGEST as u32, FORMAT.as_ptr().cast(), &raw mut address, 8) };
    }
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
