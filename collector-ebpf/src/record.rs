//! Describes a thread's user state, and writes its record into the ring.

use core::mem::MaybeUninit;

use aya_ebpf::bindings::{BPF_RB_AVAIL_DATA, BPF_RB_FORCE_WAKEUP, BPF_RB_NO_WAKEUP, bpf_dynptr};
use aya_ebpf::helpers::generated::{
    bpf_dynptr_write, bpf_get_smp_processor_id, bpf_ktime_get_ns, bpf_probe_read_kernel, bpf_ringbuf_discard_dynptr,
    bpf_ringbuf_query, bpf_ringbuf_reserve_dynptr, bpf_ringbuf_submit_dynptr, bpf_task_pt_regs,
};

use crate::memory::{Memory, kernel};
use crate::runtime_wire::{Link, MAX_LINKS};
use crate::scratch::Scratch;
use crate::wire::{Header, MAX_KERNEL_FRAMES, PRESSED_STACK, RECORD_SLACK, context, range_end};
use crate::{arch, copy, return_probes, ring, script, stack};

pub const PF_EXITING: u32 = 0x4;
const PF_IO_WORKER: u32 = 0x10;
const PF_KTHREAD: u32 = 0x20_0000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Delivery {
    Done,
    RingFull,
    /// The ring had room, but was locked.
    RingBusy,
    /// The thread ran while it was being copied.
    Withdrawn,
}

/// Fills in the user registers and the ranges to copy, or why there are none.
#[inline(always)]
pub fn describe_native(memory: impl Memory, task: u64, scratch: &mut Scratch) {
    let header = &mut scratch.header;
    for range in &mut header.ranges {
        range.len = 0;
    }
    header.go.system_sp = 0;
    header.links = 0;
    scratch.return_probes.clear();
    // The registers saved on entry to the kernel, so that a sample taken there has its user stack too.
    // SAFETY: the destination has room for `SAVED_WORDS`, and the helpers check the source.
    unsafe {
        let saved = bpf_task_pt_regs(memory.task());
        bpf_probe_read_kernel(header.registers.as_mut_ptr().cast(), arch::SAVED_WORDS as u32 * 8, saved as _);
    }
    let flags: u32 = kernel(task, config!(offsets.task_flags));
    let mm: u64 = kernel(task, config!(offsets.task_mm));
    let never_in_user_mode = header.registers[arch::IP] | header.registers[arch::SP] == 0;
    header.context = if flags & (PF_KTHREAD | PF_IO_WORKER) != 0 || never_in_user_mode {
        context::KERNEL_ONLY
    } else if mm == 0 {
        if flags & PF_EXITING != 0 { context::IN_EXIT } else { context::KERNEL_ONLY }
    } else if kernel::<u64>(mm, config!(offsets.mm_end_code)) == 0 {
        // The loader sets this last, just before it replaces the old program's registers.
        context::IN_EXEC
    } else {
        context::USER
    };
    if header.context == context::USER && !arch::is_32_bit(&header.registers) {
        stack::find_ranges(memory, task, scratch);
        return_probes::find(task, mm, &mut scratch.return_probes);
    }
}

/// The same, with the stacks that the thread has left and an interpreter's frames.
#[inline(always)]
pub fn describe_user(memory: impl Memory, task: u64, scratch: &mut Scratch) {
    describe_native(memory, task, scratch);
    if scratch.header.context == context::USER && !arch::is_32_bit(&scratch.header.registers) {
        stack::add_left_stacks(memory, task, scratch);
        script::list_frames(memory, task, scratch);
    }
}

/// Reserves the record's true size in the ring and copies the stack straight into it.
///
/// `holds` is asked afterwards whether the copy is good.
#[inline(always)]
pub fn deliver(memory: impl Memory, scratch: &mut Scratch, holds: impl FnOnce(&Header) -> bool) -> Delivery {
    let header = &mut scratch.header;
    header.last_hole = 0;
    // SAFETY: the helper has no preconditions.
    header.cpu = unsafe { bpf_get_smp_processor_id() };

    let ring = ring::of_cpu(header.cpu);
    let ring_size = u64::from(config!(ring_size));
    // SAFETY: `ring` is a ring buffer map.
    let queued = unsafe { bpf_ringbuf_query(ring, BPF_RB_AVAIL_DATA.into()) };
    if queued + u64::from(record_size(header)) > ring_size - ring_size / 4 {
        shorten(header);
    }
    let size = record_size(header);
    // The reader is woken for a batch and for each further eighth of the ring, and otherwise comes by itself.
    let (filled, eighths) = (queued + u64::from(size) + 8, !(ring_size / 8).wrapping_sub(1));
    let is_due = (queued ^ filled) & eighths != 0 && filled >= config!(ring_batch).into();
    scratch.cursor.wake = if is_due { BPF_RB_FORCE_WAKEUP } else { BPF_RB_NO_WAKEUP };

    let mut record = MaybeUninit::<bpf_dynptr>::uninit();
    let record = record.as_mut_ptr();
    // SAFETY: the reservation is released once on each path, and `scratch` begins with what is written from it.
    unsafe {
        if bpf_ringbuf_reserve_dynptr(ring, size, 0, record) != 0 {
            bpf_ringbuf_discard_dynptr(record, BPF_RB_NO_WAKEUP.into());
            return if ring::was_full(ring, queued, size) { Delivery::RingFull } else { Delivery::RingBusy };
        }
        // Read after reserving: a reader that has emptied the ring knows that no earlier sample can follow.
        scratch.header.time = bpf_ktime_get_ns();
        scratch.cursor.offset = prefix_size(&scratch.header) as u32;
        copy::ranges(memory, record, scratch);
        return_probes::restore(record, prefix_size(&scratch.header) as u32, scratch);
        if !holds(&scratch.header) {
            bpf_ringbuf_discard_dynptr(record, BPF_RB_NO_WAKEUP.into());
            return Delivery::Withdrawn;
        }
        let links = links_size(&scratch.header);
        if links != 0 {
            bpf_dynptr_write(record, scratch.cursor.offset, scratch.chain.links.as_mut_ptr().cast(), links, 0);
        }
        let prefix = prefix_size(&scratch.header) as u32;
        bpf_dynptr_write(record, 0, (&raw mut *scratch).cast(), prefix, 0);
        bpf_ringbuf_submit_dynptr(record, scratch.cursor.wake.into());
    }
    Delivery::Done
}

/// The bytes before the stack's, in a form whose bound the verifier can see.
#[inline(always)]
fn prefix_size(header: &Header) -> usize {
    const _: () = assert!((MAX_KERNEL_FRAMES + 1).is_power_of_two());
    // SAFETY: a reference is valid for reads. The read is volatile so that the mask is not optimised away.
    let frames = unsafe { core::ptr::read_volatile(&header.kernel_frames) };
    size_of::<Header>() + (frames as usize & MAX_KERNEL_FRAMES) * 8
}

#[inline(always)]
fn links_size(header: &Header) -> u32 {
    (header.links.min(MAX_LINKS as u64) as usize * size_of::<Link>()) as u32
}

#[inline(always)]
pub fn record_size(header: &Header) -> u32 {
    let rest =
        header.ranges.iter().map(|range| range.len).sum::<u32>() + header.links as u32 * size_of::<Link>() as u32;
    prefix_size(header) as u32 + rest + RECORD_SLACK
}

#[inline(always)]
fn shorten(header: &mut Header) {
    for range in &mut header.ranges {
        if range.len > PRESSED_STACK {
            (range.len, range.end) = (PRESSED_STACK, range_end::PRESSURE);
        }
    }
}
