//! Undoes, in the copy of a stack, what return probes did to the stack itself.
//!
//! To see a function return, the kernel swaps its return address for that of a trampoline. It keeps the true ones in a
//! list in the task, innermost first, each with the stack pointer at the function's entry.

use core::ffi::c_void;

use aya_ebpf::bindings::bpf_dynptr;
use aya_ebpf::helpers::generated::{bpf_dynptr_read, bpf_dynptr_write, bpf_loop};

use crate::arch;
use crate::memory::kernel;
use crate::scratch::Scratch;
use crate::wire::Header;

/// Bounds the time of one sample. The kernel keeps at most 64 return addresses, and on x86_64 each takes two steps.
const MAX_STEPS: u32 = 1 << 14;
/// A saved return address may be signed in the bits above the narrowest address space.
const UNSIGNED_BITS: u64 = (1 << 36) - 1;

#[repr(C)]
pub struct Pending {
    /// The next `struct return_instance`, or zero.
    next: u64,
    trampoline: u64,
    return_address: u64,
    /// The words that are still to be searched for the slot of that return address.
    address: u64,
    end: u64,
    /// Where in the record the first range's bytes lie.
    offset: u64,
    word: u64,
}

#[repr(C)]
struct Job {
    record: *mut bpf_dynptr,
    scratch: *mut Scratch,
}

/// Notes whether the thread is within a function that has a return probe.
#[inline(always)]
pub fn find(task: u64, mm: u64, pending: &mut Pending) {
    if config!(return_probes.task_probes) == 0 {
        return;
    }
    let probes: u64 = kernel(task, config!(return_probes.task_probes));
    if probes != 0 {
        pending.next = kernel(probes, config!(return_probes.probes_instances));
        pending.trampoline = kernel(kernel(mm, config!(return_probes.mm_area)), config!(return_probes.area_address));
    }
}

impl Pending {
    #[inline(always)]
    pub fn clear(&mut self) {
        self.next = 0;
    }

    #[inline(always)]
    fn is_trampoline(&self, word: u64) -> bool {
        (word ^ self.trampoline) & UNSIGNED_BITS == 0
    }
}

/// # Safety
/// `record` must be a live reservation that holds the ranges from `offset` on.
#[inline(always)]
pub unsafe fn restore(record: *mut bpf_dynptr, offset: u32, scratch: &mut Scratch) {
    let pending = &mut scratch.return_probes;
    if pending.next == 0 {
        return;
    }
    pending.address = scratch.header.ranges[0].start;
    pending.end = pending.address;
    pending.offset = offset.into();
    let mut job = Job { record, scratch };
    // SAFETY: `step` has the signature that the helper calls, and `job` outlives the loop.
    unsafe { bpf_loop(MAX_STEPS, step as *mut c_void, (&raw mut job).cast(), 0) };
}

/// Looks at one word, or moves on to the next return address. Returns 1 when there is none.
extern "C" fn step(_index: u64, job: &mut Job) -> u64 {
    // SAFETY: `restore` lends its exclusive reference for the length of the loop.
    let Scratch { header, return_probes: pending, .. } = unsafe { &mut *job.scratch };
    if pending.address >= pending.end {
        if pending.next == 0 {
            return 1;
        }
        take_next(header, pending);
        return 0;
    }
    let address = pending.address;
    pending.address += 8;
    let Some(within) = offset_in_ranges(header, address) else { return 0 };
    let offset = (pending.offset + within) as u32;
    // SAFETY: both words are 8 bytes long, and the helpers check the offset against the reservation.
    unsafe {
        let is_read = bpf_dynptr_read((&raw mut pending.word).cast(), 8, job.record, offset, 0) == 0;
        if is_read && pending.is_trampoline(pending.word) {
            bpf_dynptr_write(job.record, offset, (&raw mut pending.return_address).cast(), 8, 0);
        }
    }
    0
}

#[inline(always)]
fn take_next(header: &mut Header, pending: &mut Pending) {
    let instance = pending.next;
    let entry_sp: u64 = kernel(instance, config!(return_probes.instance_stack));
    pending.return_address = kernel(instance, config!(return_probes.instance_return_address));
    pending.next = kernel(instance, config!(return_probes.instance_next));
    let lowest = entry_sp.wrapping_add_signed(arch::RETURN_SLOT.start);
    pending.end = entry_sp.wrapping_add_signed(arch::RETURN_SLOT.end);
    // Words that were searched for an inner function are not searched again.
    if !(lowest..=pending.end).contains(&pending.address) {
        pending.address = lowest;
    }
    // A function that `longjmp` has left stays in the list for a while, but lies below the stack pointer.
    if let Some(link) = arch::LINK
        && entry_sp >= header.registers[arch::SP]
        && pending.is_trampoline(header.registers[link])
    {
        header.registers[link] = pending.return_address;
    }
}

/// The second range counts too, as it holds the stack that a signal interrupted.
#[inline(always)]
fn offset_in_ranges(header: &Header, address: u64) -> Option<u64> {
    let [first, second, ..] = &header.ranges;
    let in_first = address.wrapping_sub(first.start);
    let in_second = address.wrapping_sub(second.start);
    if in_first < first.len.into() {
        Some(in_first)
    } else {
        (in_second < second.len.into()).then(|| u64::from(first.len) + in_second)
    }
}
