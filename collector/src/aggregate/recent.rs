//! Interns a thread's frames cheaply: most of the outer ones are those of its previous sample.

use crate::address::RunAddress;
use crate::event::{Pid, WouldWait};
use crate::profile::{LocationId, StackId, StackTree};
use crate::unwind::Frame;

const THREAD_SLOTS: usize = 256;
/// Over all slots: 8 MiB.
const MAX_FRAMES: usize = 1 << 19;
const ADDRESS_SLOT_BITS: u32 = 14;

pub struct RecentStacks {
    threads: Vec<Previous>,
    /// The frames that the slots have room for.
    capacity: usize,
    pub addresses: RecentAddresses,
}

/// Epoch, address and location. No space has epoch zero.
pub struct RecentAddresses(Vec<[u64; 3]>);

impl RecentAddresses {
    /// What `locate` gives, or has given.
    #[inline]
    pub fn locate(
        &mut self,
        epoch: u64,
        address: RunAddress,
        locate: impl FnOnce(RunAddress) -> Result<(LocationId, bool), WouldWait>,
    ) -> Result<(LocationId, bool), WouldWait> {
        let hash = (address.0 ^ epoch.rotate_left(32)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let slot = &mut self.0[(hash >> (64 - ADDRESS_SLOT_BITS)) as usize];
        if (slot[0], slot[1]) == (epoch, address.0) {
            return Ok((slot[2] as LocationId, true));
        }
        let (location, lasting) = locate(address)?;
        if lasting {
            *slot = [epoch, address.0, location.into()];
        }
        Ok((location, lasting))
    }
}

#[derive(Clone, Default)]
struct Previous {
    epoch: u64,
    root: StackId,
    /// Outermost first, each with the stack that ends in it.
    frames: Vec<(RunAddress, StackId)>,
}

impl Default for RecentStacks {
    fn default() -> Self {
        Self {
            threads: vec![Previous::default(); THREAD_SLOTS],
            capacity: 0,
            addresses: RecentAddresses(vec![[0; 3]; 1 << ADDRESS_SLOT_BITS]),
        }
    }
}

impl RecentStacks {
    /// The stack of `frames` on `root`. `locate` gives an address's location, and whether that may be remembered.
    pub fn intern(
        &mut self,
        tid: Pid,
        epoch: u64,
        root: StackId,
        frames: &[Frame],
        stacks: &mut StackTree,
        mut locate: impl FnMut(RunAddress) -> Result<(LocationId, bool), WouldWait>,
    ) -> Result<StackId, WouldWait> {
        let slot = tid as usize % THREAD_SLOTS;
        self.make_room(slot, frames.len());
        let previous = &mut self.threads[slot];
        if (previous.epoch, previous.root) != (epoch, root) {
            (previous.epoch, previous.root) = (epoch, root);
            previous.frames.clear();
        }
        let outermost_first = frames.iter().rev().map(|frame| frame.address);
        let shared = outermost_first.clone().zip(&previous.frames).take_while(|(new, old)| *new == old.0).count();
        previous.frames.truncate(shared);
        let mut stack = previous.frames.last().map_or(root, |&(_, stack)| stack);
        for address in outermost_first.skip(shared) {
            let (location, lasting) = self.addresses.locate(epoch, address, &mut locate)?;
            if !lasting {
                previous.epoch = 0;
            }
            stack = stacks.push(stack, location);
            previous.frames.push((address, stack));
        }
        Ok(stack)
    }

    /// Lets a slot hold `frames`. If all would then hold too many, they are emptied first.
    fn make_room(&mut self, slot: usize, frames: usize) {
        let missing = frames.saturating_sub(self.threads[slot].frames.capacity());
        if missing == 0 {
            return;
        }
        if self.capacity + missing > MAX_FRAMES {
            self.threads.fill_with(Previous::default);
            self.capacity = 0;
        }
        let kept = &mut self.threads[slot].frames;
        let before = kept.capacity();
        kept.reserve(frames - kept.len());
        self.capacity += kept.capacity() - before;
    }
}
