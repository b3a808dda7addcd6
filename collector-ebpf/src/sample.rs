//! Takes one sample of the current thread, or counts why it could not.

use core::mem::MaybeUninit;

use aya_ebpf::EbpfContext;
use aya_ebpf::bindings::{BPF_RB_AVAIL_DATA, BPF_RB_FORCE_WAKEUP, BPF_RB_NO_WAKEUP, bpf_dynptr};
use aya_ebpf::helpers::generated::{
    bpf_dynptr_write, bpf_get_current_task, bpf_get_current_task_btf, bpf_get_smp_processor_id, bpf_get_stack,
    bpf_ktime_get_ns, bpf_probe_read_kernel, bpf_ringbuf_discard_dynptr, bpf_ringbuf_query, bpf_ringbuf_reserve_dynptr,
    bpf_ringbuf_submit_dynptr, bpf_task_pt_regs,
};
use aya_ebpf::macros::map;
use aya_ebpf::maps::PerCpuArray;
use aya_log_ebpf::debug;

use crate::cgroup::Cgroup;
use crate::memory::kernel;
use crate::wire::{Counters, Header, MAX_KERNEL_FRAMES, PRESSED_STACK, RECORD_SLACK, context, range_end};
use crate::{arch, copy, goroutine, ring, stack, target};

const PF_EXITING: u32 = 0x4;
const PF_IO_WORKER: u32 = 0x10;
const PF_KTHREAD: u32 = 0x20_0000;
const SIGNAL_GROUP_EXIT: u32 = 0x4;
/// A larger stack is not copied ahead of an exec or an exit.
const MAX_PARTING_RECORD: u32 = 64 << 10;

/// The start of a record as it is put together, and working state that need not burden the verifier.
#[repr(C)]
pub struct Scratch {
    pub header: Header,
    kernel_frames: [u64; MAX_KERNEL_FRAMES],
    pub cursor: copy::Cursor,
    pub search: stack::Search,
    pub go_search: goroutine::Search,
    busy: u64,
}

/// One for samples and one for parting copies, which a sample may interrupt.
#[map]
static SCRATCH: PerCpuArray<Scratch> = PerCpuArray::with_max_entries(2, 0);
#[map]
static COUNTERS: PerCpuArray<Counters> = PerCpuArray::with_max_entries(1, 0);

#[inline(always)]
pub fn take(program: &impl EbpfContext, period: u64) -> Option<()> {
    // SAFETY: the helper has no preconditions.
    let task = unsafe { bpf_get_current_task() };
    let (pid, tid) = target::current(task)?;
    // SAFETY: both are this CPU's own. A program that interrupts this one only counts itself and leaves.
    let (counters, scratch) = unsafe { (&mut *COUNTERS.get_ptr_mut(0)?, &mut *SCRATCH.get_ptr_mut(0)?) };
    let cgroup = Cgroup::of(task);
    if cgroup.excludes(task) {
        counters.excluded += 1;
        return None;
    }
    counters.taken += 1;
    // Besides sharing the scratch space, a nested reservation can spin for 250 ms on Linux 6.15 to 6.18.
    if scratch.busy != 0 {
        counters.reentered += 1;
        return None;
    }
    scratch.busy = 1;
    barrier();

    (scratch.header.pid, scratch.header.tid, scratch.header.period) = (pid, tid, period);
    scratch.header.cgroup = cgroup.id;
    cgroup.announce();
    describe_user(task, scratch);
    scratch.header.kernel_frames = kernel_chain(program, &mut scratch.kernel_frames);
    if !deliver(scratch) {
        counters.ring_full += 1;
    }

    barrier();
    scratch.busy = 0;
    if counters.taken == 1 {
        debug!(program, "first sample on CPU {}: thread {}", scratch.header.cpu, tid);
    }
    Some(())
}

/// Fills in the kernel's call chain, and returns its length.
#[inline(always)]
fn kernel_chain(program: &impl EbpfContext, frames: &mut [u64; MAX_KERNEL_FRAMES]) -> u32 {
    // SAFETY: the context begins with the interrupted registers, and the buffer is as long as stated.
    unsafe {
        // Even an empty chain costs the clearing of the buffer.
        if program.as_ptr().cast::<i64>().add(arch::IP).read() >= 0 {
            return 0;
        }
        bpf_get_stack(program.as_ptr(), frames.as_mut_ptr().cast(), size_of_val(frames) as u32, 0).max(0) as u32 / 8
    }
}

/// Copies the stack of a thread that is about to give up its address space, for the samples taken meanwhile.
#[inline(always)]
pub fn copy_before_parting() -> Option<()> {
    // SAFETY: the helper has no preconditions.
    let task = unsafe { bpf_get_current_task() };
    let (pid, tid) = target::current(task)?;
    let exiting = kernel::<u32>(task, config!(offsets.task_flags)) & PF_EXITING != 0;
    let signal: u64 = kernel(task, config!(offsets.task_signal));
    // A thread that ends alone has no address space to take down.
    if exiting && kernel::<u32>(signal, config!(offsets.signal_flags)) & SIGNAL_GROUP_EXIT == 0 {
        return None;
    }
    if Cgroup::of(task).excludes(task) {
        return None;
    }
    // SAFETY: it is this CPU's own, and the kernel does not nest a raw tracepoint's program within itself.
    let scratch = unsafe { &mut *SCRATCH.get_ptr_mut(1)? };
    (scratch.header.pid, scratch.header.tid) = (pid, tid);
    describe_user(task, scratch);
    if scratch.header.context == context::USER && record_size(&scratch.header) <= MAX_PARTING_RECORD {
        scratch.header.context = if exiting { context::BEFORE_EXIT } else { context::BEFORE_EXEC };
        deliver(scratch);
    }
    Some(())
}

/// Fills in the user registers and the ranges to copy, or why there are none.
#[inline(always)]
fn describe_user(task: u64, scratch: &mut Scratch) {
    let header = &mut scratch.header;
    for range in &mut header.ranges {
        range.len = 0;
    }
    header.go.system_sp = 0;
    // The registers saved on entry to the kernel, so that a sample taken there has its user stack too.
    // SAFETY: the destination has room for `SAVED_WORDS`, and the helpers check the source.
    unsafe {
        let saved = bpf_task_pt_regs(bpf_get_current_task_btf());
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
        stack::find_ranges(task, mm, scratch);
    }
}

/// Reserves the record's true size in the ring and copies the stack straight into it.
#[inline(always)]
fn deliver(scratch: &mut Scratch) -> bool {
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
    // The reader is woken once for each eighth of the ring, and otherwise comes by itself.
    let batch = !(ring_size / 8).wrapping_sub(1);
    let wake =
        if (queued ^ (queued + u64::from(size) + 8)) & batch != 0 { BPF_RB_FORCE_WAKEUP } else { BPF_RB_NO_WAKEUP };
    scratch.cursor.wake = wake;

    let mut record = MaybeUninit::<bpf_dynptr>::uninit();
    let record = record.as_mut_ptr();
    // SAFETY: the reservation is released once on each path, and `scratch` begins with what is written from it.
    unsafe {
        if bpf_ringbuf_reserve_dynptr(ring, size, 0, record) != 0 {
            bpf_ringbuf_discard_dynptr(record, BPF_RB_NO_WAKEUP.into());
            return false;
        }
        // Read after reserving: a reader that has emptied the ring knows that no earlier sample can follow.
        scratch.header.time = bpf_ktime_get_ns();
        scratch.cursor.offset = prefix_size(&scratch.header) as u32;
        copy::ranges(record, scratch);
        let prefix = prefix_size(&scratch.header) as u32;
        bpf_dynptr_write(record, 0, (&raw mut *scratch).cast(), prefix, 0);
        bpf_ringbuf_submit_dynptr(record, scratch.cursor.wake.into());
    }
    true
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
fn record_size(header: &Header) -> u32 {
    prefix_size(header) as u32 + header.ranges.iter().map(|range| range.len).sum::<u32>() + RECORD_SLACK
}

#[inline(always)]
fn shorten(header: &mut Header) {
    for range in &mut header.ranges {
        if range.len > PRESSED_STACK {
            (range.len, range.end) = (PRESSED_STACK, range_end::PRESSURE);
        }
    }
}

/// Keeps the compiler from moving memory accesses across this point. BPF has no fence instruction.
#[inline(always)]
fn barrier() {
    // SAFETY: the instruction does nothing. Without one, the line table is not valid.
    unsafe { core::arch::asm!("goto +0", options(nostack)) }
}
