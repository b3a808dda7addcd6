//! Finds where a thread left one stack for another.
//!
//! Code that switches stacks must get back, so it keeps the old stack pointer: near the base of the frames on the new
//! stack, or in a register that its callees save there. Only unwind rules tell which word that is, so the lowest that
//! points into the old stack is taken. A stale one costs a longer copy, and never a frame.

use core::ffi::c_void;
use core::ops::Range;

use aya_ebpf::helpers::generated::bpf_loop;

use crate::arch;
use crate::memory::{Lent, Memory};
use crate::scratch::Scratch;

/// How many words are looked at.
const REACH: u32 = 128;

#[repr(C)]
pub struct Search {
    base: u64,
    floor: u64,
    lowest: u64,
}

impl Search {
    #[inline(always)]
    fn consider(&mut self, word: u64) {
        if (self.floor..self.lowest).contains(&word) {
            self.lowest = word;
        }
    }
}

/// Where the live part of `left` starts, by the registers and the words below `base`. It is `left.end` if none tells.
#[inline(always)]
pub fn live_start<M: Memory>(memory: M, base: u64, left: Range<u64>, scratch: &mut Scratch) -> u64 {
    extern "C" fn look<M: Memory>(index: u64, Lent { memory, state: scratch }: &mut Lent<M, Scratch>) -> u64 {
        let Scratch { header, left_stack: search, .. } = scratch;
        search.consider(match index as u32 {
            0 => header.registers[arch::FP],
            1 => header.registers[arch::FIRST_CALLEE_SAVED],
            index => memory.user(search.base.wrapping_sub(8 * (u64::from(index) - 1))),
        });
        0
    }
    scratch.left_stack = Search { base, floor: left.start, lowest: left.end };
    let mut lent = Lent { memory, state: &mut *scratch };
    // SAFETY: `look` has the signature that the helper calls, and `lent` outlives the loop.
    unsafe { bpf_loop(2 + REACH, look::<M> as *mut c_void, (&raw mut lent).cast(), 0) };
    scratch.left_stack.lowest
}
