//! Each CPU's working memory. Programs interrupt and preempt each other, so there are several pieces to claim.

use aya_ebpf::macros::map;
use aya_ebpf::maps::PerCpuArray;

use crate::wire::{Header, MAX_KERNEL_FRAMES};
use crate::{copy, goroutine, left_stack, ocaml, return_probes, script, stack};

/// The start of a record as it is put together, and working state that need not burden the verifier.
#[repr(C)]
pub struct Scratch {
    pub header: Header,
    pub kernel_frames: [u64; MAX_KERNEL_FRAMES],
    pub cursor: copy::Cursor,
    pub search: stack::Search,
    pub go_search: goroutine::Search,
    pub left_stack: left_stack::Search,
    pub ocaml: ocaml::Thread,
    pub return_probes: return_probes::Pending,
    /// Its own in [`CLAIMED`].
    bit: u64,
    pub chain: script::Chain,
}

#[map]
static SCRATCH: PerCpuArray<Scratch> = PerCpuArray::with_max_entries(4, 0);
#[map]
static CLAIMED: PerCpuArray<u64> = PerCpuArray::with_max_entries(1, 0);

impl Scratch {
    /// With `alone`, it fails if any other piece is in use.
    #[inline(always)]
    pub fn claim(alone: bool) -> Option<&'static mut Self> {
        let claimed = CLAIMED.get_ptr_mut(0)?;
        // SAFETY: `claimed` points into its map, and is changed only atomically. Whoever sets a bit owns that piece.
        unsafe {
            let others = claimed.read_volatile();
            if alone && others != 0 {
                return None;
            }
            // The lowest free one, without a branch for the verifier to follow through the rest of the program.
            let bit = !others & others.wrapping_add(1);
            let scratch = SCRATCH.get_ptr_mut(((bit >> 1) - (bit >> 3)) as u32)?;
            let mut before = bit;
            core::arch::asm!("{0} = atomic_fetch_or((u64 *)({1} + 0), {0})", inout(reg) before, in(reg) claimed);
            if before & bit != 0 {
                return None;
            }
            (*scratch).bit = bit;
            Some(&mut *scratch)
        }
    }

    #[inline(always)]
    pub fn release(&mut self) {
        if let Some(claimed) = CLAIMED.get_ptr_mut(0) {
            // SAFETY: `claimed` points into its map, and is changed only atomically.
            unsafe { core::arch::asm!("lock *(u64 *)({} + 0) &= {}", in(reg) claimed, in(reg) !self.bit) }
        }
    }
}
