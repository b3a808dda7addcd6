//! Takes one sample of the current thread, or counts why it could not.

use aya_ebpf::EbpfContext;
use aya_ebpf::helpers::generated::{bpf_get_current_task, bpf_get_stack};
use aya_ebpf::macros::map;
use aya_ebpf::maps::PerCpuArray;
use aya_log_ebpf::debug;

use crate::cgroup::Cgroup;
use crate::memory::{Own, kernel};
use crate::record::{Delivery, PF_EXITING, deliver, describe_native, describe_user, record_size};
use crate::scratch::Scratch;
use crate::wire::{Cookie, Counters, IDLE_TASK, context};
use crate::{idle, target};

const SIGNAL_GROUP_EXIT: u32 = 0x4;
/// A larger stack is not copied ahead of an exec or an exit.
const MAX_PARTING_RECORD: u32 = 64 << 10;

#[map]
static COUNTERS: PerCpuArray<Counters> = PerCpuArray::with_max_entries(1, 0);

/// Adds to one of this CPU's counters.
#[inline(always)]
pub fn count(counter: impl FnOnce(&mut Counters) -> &mut u64, amount: u64) {
    if let Some(counters) = COUNTERS.get_ptr_mut(0) {
        // SAFETY: `counters` points into its map, and is changed only atomically.
        unsafe { core::arch::asm!("lock *(u64 *)({} + 0) += {}", in(reg) counter(&mut *counters), in(reg) amount) }
    }
}

/// Counts a sample as taken, and as lost unless it was delivered. With `None`, it had no working memory.
#[inline(always)]
pub fn account(delivery: Option<Delivery>) {
    match delivery {
        Some(Delivery::Withdrawn) => return,
        Some(Delivery::Done) => {}
        Some(Delivery::RingFull) => count(|counters| &mut counters.ring_full, 1),
        Some(Delivery::RingBusy) => count(|counters| &mut counters.ring_busy, 1),
        None => count(|counters| &mut counters.reentered, 1),
    }
    count(|counters| &mut counters.taken, 1);
}

/// If the current task is the idle one, `counts_when_idle` is given it and decides.
#[inline(always)]
pub fn take(
    program: &impl EbpfContext,
    cookie: Cookie,
    period: u64,
    in_kernel: impl FnOnce() -> bool,
    counts_when_idle: impl FnOnce(u64) -> bool,
) -> Option<()> {
    // SAFETY: the helper has no preconditions.
    let task = unsafe { bpf_get_current_task() };
    let (pid, tid) = if idle::is_current() {
        counts_when_idle(task).then_some((IDLE_TASK, IDLE_TASK))?
    } else if cookie.is_for_idle_task() {
        return None;
    } else {
        target::current(task)?
    };
    let cgroup = Cgroup::of(task);
    if cgroup.excludes(task) {
        count(|counters| &mut counters.excluded, 1);
        return None;
    }
    // A reservation within another can deadlock before Linux 6.15, and spin for 250 ms up to 6.18.
    let Some(scratch) = Scratch::claim(cookie.alone()) else {
        account(None);
        return None;
    };
    let header = &mut scratch.header;
    (header.pid, header.tid, header.cgroup) = (pid, tid, cgroup.id);
    (header.event, header.period) = (cookie.event(), period);
    cgroup.announce();
    describe_user(Own, task, scratch);
    // Even an empty chain costs the clearing of the buffer.
    (scratch.header.kernel_frames, scratch.header.kernel_skip) = (0, 0);
    if in_kernel() {
        kernel_chain(program, scratch);
    }
    account(Some(deliver(Own, scratch, |_| true)));
    if COUNTERS.get(0).is_some_and(|counters| counters.taken == 1) {
        debug!(program, "first sample on CPU {}: thread {}", scratch.header.cpu, scratch.header.tid);
    }
    scratch.release();
    Some(())
}

/// Fills in the kernel's call chain.
#[inline(always)]
pub fn kernel_chain(program: &impl EbpfContext, scratch: &mut Scratch) {
    let frames = &mut scratch.kernel_frames;
    // SAFETY: the buffer is as long as stated.
    let bytes = unsafe { bpf_get_stack(program.as_ptr(), frames.as_mut_ptr().cast(), size_of_val(frames) as u32, 0) };
    scratch.header.kernel_frames = bytes.max(0) as u32 / 8;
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
    if !target::is_in_cgroup() || Cgroup::of(task).excludes(task) {
        return None;
    }
    let scratch = Scratch::claim(false)?;
    (scratch.header.pid, scratch.header.tid) = (pid, tid);
    (scratch.header.kernel_frames, scratch.header.kernel_skip) = (0, 0);
    // Verifying the search for further stacks and an interpreter's frames a second time would slow every start.
    describe_native(Own, task, scratch);
    if scratch.header.context == context::USER && record_size(&scratch.header) <= MAX_PARTING_RECORD {
        scratch.header.context = if exiting { context::BEFORE_EXIT } else { context::BEFORE_EXEC };
        deliver(Own, scratch, |_| true);
    }
    scratch.release();
    Some(())
}
