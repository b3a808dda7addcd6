//! Finds the live part of a thread's stacks: from just below the stack pointer to the top.

use core::ffi::c_void;

use aya_ebpf::helpers::generated::{bpf_find_vma, bpf_loop};

use crate::memory::{Lent, Memory, kernel};
use crate::scratch::Scratch;
use crate::wire::{MAX_RANGES, Range, range_end};
use crate::{arch, goroutine, left_stack, ocaml};

/// Leaf functions and epilogues keep saved registers this far below the stack pointer.
const RED_ZONE: u64 = 128;
/// The most that is copied of a stack whose top is not known, such as a fiber's in the heap.
const UNKNOWN_EXTENT_CAP: u64 = 128 << 10;
/// A candidate for the top that is further away than this belongs to some other stack.
const LARGEST_STACK: u64 = 1 << 30;
/// How far below an alternate stack's top the first signal frame can lie. Vector state takes most of it.
const SIGNAL_FRAME_REACH: u32 = 20 << 10;

/// The state of a search that goes through a callback.
#[repr(C)]
pub struct Search {
    altstack_base: u64,
    altstack_size: u64,
    found: u64,
    /// The frame pointer that goes with the stack pointer being bounded.
    pub fp: u64,
    /// The top of the thread's own stack, if the stack pointer was found near the top of another mapping. Else zero.
    own_top: u64,
    /// The thread and the page for which the end of a mapping was last looked up, and that end.
    last_tid: u64,
    last_page: u64,
    mapping_end: u64,
}

#[inline(always)]
pub fn find_ranges(memory: impl Memory, task: u64, scratch: &mut Scratch) {
    let mut sp = scratch.header.registers[arch::SP];
    let mut index = 0;
    let base: u64 = kernel(task, config!(offsets.task_altstack_base));
    if base != 0 {
        let size: u64 = kernel(task, config!(offsets.task_altstack_size));
        scratch.search.fp = scratch.header.registers[arch::FP];
        goroutine::recognise(memory, task, base, size, scratch);
        if sp.wrapping_sub(base) < size {
            set(&mut scratch.header.ranges[0], sp, base.wrapping_add(size), range_end::TOP);
            sp = interrupted_sp(memory, &mut scratch.search, base, size);
            if sp == 0 {
                return;
            }
            index = 1;
        }
    }
    if scratch.header.go.system_sp != 0 {
        goroutine::bound_stacks(memory, task, sp, index, scratch);
    } else {
        bound_thread_stack(memory, task, sp, index, scratch);
    }
}

/// Adds the stacks that the thread has left for the one in the first range, since unwind rules may lead back to them.
#[inline(never)]
pub fn add_left_stacks(memory: impl Memory, task: u64, scratch: &mut Scratch) {
    // Go's stacks, and the one that a signal interrupted, have been found already.
    if scratch.header.go.system_sp != 0 || scratch.header.ranges[1].len != 0 {
        return;
    }
    scratch.ocaml.fiber = 0;
    ocaml::recognise(memory, task, scratch);
    let sp = scratch.header.registers[arch::SP];
    let ocaml::Thread { fiber, top, c_link, .. } = scratch.ocaml;
    if fiber == 0 {
        let own_top = scratch.search.own_top;
        if own_top != 0 {
            // Nothing is mapped below the main thread's stack, but anything may lie just below another's.
            let is_main = scratch.header.pid == scratch.header.tid;
            let reach = if is_main { config!(max_stack).into() } else { UNKNOWN_EXTENT_CAP };
            let own_stack = own_top.wrapping_sub(reach)..own_top;
            let start = left_stack::live_start(memory, scratch.search.mapping_end, own_stack, scratch);
            if start != own_top {
                set(&mut scratch.header.ranges[1], start, own_top, range_end::TOP);
            }
        }
        return;
    }
    if scratch.ocaml.is_on_fiber(sp) {
        set(&mut scratch.header.ranges[0], sp, scratch.ocaml.end(), range_end::TOP);
        bound_thread_stack(memory, task, c_link, 1, scratch);
    } else {
        // The link holds the fiber's own address, and then the stack pointer that the last slow call into C left at.
        let start = left_stack::live_start(memory, c_link.wrapping_add(16), fiber.wrapping_add(8)..top, scratch);
        set(&mut scratch.header.ranges[1], start, scratch.ocaml.end(), range_end::TOP);
    }
    ocaml::add_parents(memory, scratch);
}

/// Sets range `index` to the rest of the ordinary stack that holds `sp`.
#[inline(never)]
pub fn bound_thread_stack(memory: impl Memory, task: u64, sp: u64, index: usize, scratch: &mut Scratch) {
    let Scratch { header, search, .. } = scratch;
    let mm: u64 = kernel(task, config!(offsets.task_mm));
    // The main thread's stack ends at its arguments. A C library puts any other thread's just below its TLS.
    let to_arguments = kernel::<u64>(mm, config!(offsets.mm_start_stack)).wrapping_add(8).wrapping_sub(sp);
    let to_tls = kernel::<u64>(task, config!(offsets.task_thread_pointer)).wrapping_sub(sp);
    let distance = to_arguments.min(to_tls);
    // A main thread that is below its TLS runs a fiber, unless it was forked from another thread.
    let doubtful = to_tls < to_arguments && header.pid == header.tid;
    let (trusted, likely) = if doubtful { (0, UNKNOWN_EXTENT_CAP) } else { (config!(max_stack).into(), LARGEST_STACK) };

    search.own_top = 0;
    let (len, end) = if distance <= trusted {
        (distance, range_end::TOP)
    } else {
        match distance_to_mapping_end(memory, search, header.tid, sp) {
            Some(room) if distance <= room => (distance, range_end::TOP),
            Some(room) if room <= UNKNOWN_EXTENT_CAP => {
                search.own_top = sp.wrapping_add(if header.pid == header.tid { to_arguments } else { to_tls });
                (room, range_end::TOP)
            }
            None if distance <= likely => (distance, range_end::TOP),
            _ => (UNKNOWN_EXTENT_CAP, range_end::UNKNOWN_EXTENT),
        }
    };
    set(&mut header.ranges[index.min(MAX_RANGES - 1)], sp, sp.wrapping_add(len), end);
}

/// Makes `range` reach from the red zone below `sp` to `top`, or to the limit.
#[inline(always)]
pub fn set(range: &mut Range, sp: u64, top: u64, end: u32) {
    range.start = sp.wrapping_sub(RED_ZONE) & !7;
    let len = top.saturating_sub(range.start) & !7;
    let limit = config!(max_stack);
    (range.len, range.end) = if len > limit.into() { (limit, range_end::LIMIT) } else { (len as u32, end) };
}

/// `None` when the address space is being changed, as the helper only tries its lock.
#[inline(always)]
fn distance_to_mapping_end(memory: impl Memory, search: &mut Search, tid: u32, address: u64) -> Option<u64> {
    extern "C" fn note_end(_task: u64, vma: u64, search: &mut &mut Search) -> u64 {
        search.mapping_end = kernel(vma, config!(offsets.vma_end));
        0
    }
    let mut lent = &mut *search;
    // SAFETY: `note_end` has the signature that the helper calls, and `lent` outlives the call.
    let status = unsafe { bpf_find_vma(memory.task(), address, note_end as *mut c_void, (&raw mut lent).cast(), 0) };
    // The helper also fails if it has run before in the same interrupt, as when two timers are due together.
    let page = address >> 12;
    if status != 0 && (search.last_tid, search.last_page) != (tid.into(), page) {
        return None;
    }
    search.last_tid = tid.into();
    search.last_page = page;
    Some(search.mapping_end.wrapping_sub(address))
}

/// The stack pointer that the outermost signal on an alternate stack interrupted, or zero.
///
/// Its frame lies below vector state of unknown size, and is known by its own description of the alternate stack.
#[inline(always)]
fn interrupted_sp<M: Memory>(memory: M, search: &mut Search, base: u64, size: u64) -> u64 {
    extern "C" fn look<M: Memory>(index: u64, Lent { memory, state: search }: &mut Lent<M, Search>) -> u64 {
        let top = search.altstack_base.wrapping_add(search.altstack_size) & !15;
        let address = top.wrapping_sub(arch::SIGNAL_STACK_TO_SP + 16 * (u64::from(index as u32) + 1));
        let [base, _flags, size] = memory.user::<[u64; 3]>(address);
        if base != search.altstack_base || size != search.altstack_size {
            return 0;
        }
        search.found = memory.user(address.wrapping_add(arch::SIGNAL_STACK_TO_SP));
        search.fp = memory.user(address.wrapping_add(arch::SIGNAL_STACK_TO_FP));
        1
    }
    *search = Search { altstack_base: base, altstack_size: size, found: 0, fp: 0, own_top: 0, ..*search };
    let mut lent = Lent { memory, state: &mut *search };
    // SAFETY: `look` has the signature that the helper calls, and `lent` outlives the loop.
    unsafe { bpf_loop(SIGNAL_FRAME_REACH / 16, look::<M> as *mut c_void, (&raw mut lent).cast(), 0) };
    search.found
}
