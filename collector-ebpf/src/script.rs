//! Lists an interpreter's frames for a sample, and describes each function once, while it is sure to be alive.

use core::ffi::c_void;

use aya_ebpf::bindings::{BPF_F_NO_PREALLOC, BPF_RB_AVAIL_DATA, BPF_RB_FORCE_WAKEUP, BPF_RB_NO_WAKEUP};
use aya_ebpf::helpers::generated::{
    bpf_get_smp_processor_id, bpf_ringbuf_query, bpf_ringbuf_reserve, bpf_ringbuf_submit,
};
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, HashMap};

use crate::memory::Memory;
use crate::runtime_wire::{DESCRIPTION_MARK, Description, Link, MAX_FILE, MAX_LINKS, MAX_NAME, MAX_TABLE, Plan, Text};
use crate::scratch::Scratch;
use crate::wire::MAX_SHARDS;
use crate::{python, ring};

const DESCRIBED_SETS: u32 = 1 << 13;

/// By process. The loader sets the size.
#[map]
static PLANS: HashMap<u32, Plan> = HashMap::with_max_entries(1, BPF_F_NO_PREALLOC);
/// By shard. Userspace advances one when it forgets functions, which gives them all new keys.
#[map]
static GENERATIONS: Array<u64> = Array::with_max_entries(MAX_SHARDS, 0);
/// The latest keys that were described, in sets of four. One that is pushed out is just described again.
#[map]
static DESCRIBED: Array<[u64; 4]> = Array::with_max_entries(DESCRIBED_SETS, 0);

#[repr(C)]
pub struct Chain {
    pub plan: Plan,
    /// What each key starts from.
    pub seed: u64,
    /// Of the function at hand, with the addresses of its three texts.
    pub description: Description,
    pub sources: [u64; 3],
    pub python: python::Walk,
    pub links: [Link; MAX_LINKS],
}

/// Fills in the links, if the thread's process has an interpreter.
#[inline(always)]
pub fn list_frames(memory: impl Memory, task: u64, scratch: &mut Scratch) -> Option<()> {
    if config!(interpreters) == 0 {
        return None;
    }
    let plan = PLANS.get_ptr(scratch.header.pid)?;
    // SAFETY: the pointer is into the map, any bytes are a valid value, and the helper has no preconditions.
    let (plan, cpu) = unsafe { (&*plan, bpf_get_smp_processor_id()) };
    // Each ring has a reader of its own, who must be told.
    let shard = cpu.checked_div(config!(cpus_per_shard))?.min(config!(shards).wrapping_sub(1));
    let chain = &mut scratch.chain;
    chain.plan = *plan;
    chain.seed = mix(mix(plan.root, shard.into()), *GENERATIONS.get(shard)?);
    python::list_frames(memory, task, scratch);
    Some(())
}

#[inline(always)]
pub fn mix(hash: u64, word: u64) -> u64 {
    let product = (hash ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    product ^ product >> 32
}

#[inline(always)]
pub fn push(scratch: &mut Scratch, link: Link) {
    let count = scratch.header.links;
    if let Some(slot) = scratch.chain.links.get_mut(count as usize) {
        *slot = link;
        scratch.header.links = count + 1;
    }
}

/// Sends the chain's description, unless this ring's reader has it.
#[inline(always)]
pub fn describe_once(memory: impl Memory, chain: &mut Chain) -> Option<()> {
    let key = chain.description.key;
    let set = DESCRIBED.get_ptr_mut((key >> 8) as u32 % DESCRIBED_SETS)?;
    // SAFETY: the pointer is into the map. A race with another CPU only costs a second description.
    let set = unsafe { &mut *set };
    if set[0] == key || set[1] == key || set[2] == key || set[3] == key {
        return None;
    }
    // The verifier wants a reservation of constant size.
    match chain.description.table.len {
        ..=1020 => send::<1024>(memory, chain),
        len if len <= 8188 || (config!(ring_size) as usize) < 16 * MAX_TABLE => send::<8192>(memory, chain),
        _ => send::<MAX_TABLE>(memory, chain),
    }?;
    *set = [chain.description.key, set[0], set[1], set[2]];
    Some(())
}

#[repr(C)]
struct Record<const TABLE: usize> {
    description: Description,
    name: [u8; MAX_NAME],
    file: [u8; MAX_FILE],
    table: [u8; TABLE],
}

#[inline(always)]
fn send<const TABLE: usize>(memory: impl Memory, chain: &mut Chain) -> Option<()> {
    // SAFETY: the reservation is as large as the record, and is submitted.
    unsafe {
        let ring = ring::of_cpu(bpf_get_smp_processor_id());
        let record =
            bpf_ringbuf_reserve(ring, size_of::<Record<TABLE>>() as u64, 0).cast::<Record<TABLE>>().as_mut()?;
        let Plan { runtime, version, .. } = chain.plan;
        let whole_table = chain.description.table.len;
        record.description = Description { mark: DESCRIPTION_MARK, runtime, version, whole_table, ..chain.description };
        copy(memory, &mut record.name, &mut record.description.name, chain.sources[0]);
        copy(memory, &mut record.file, &mut record.description.file, chain.sources[1]);
        copy(memory, &mut record.table, &mut record.description.table, chain.sources[2]);
        // They come in bursts, which can take the ring past the marks at which a sample would wake its reader.
        let is_filling = bpf_ringbuf_query(ring, BPF_RB_AVAIL_DATA.into()) > config!(ring_batch).into();
        let wake = if is_filling { BPF_RB_FORCE_WAKEUP } else { BPF_RB_NO_WAKEUP };
        bpf_ringbuf_submit((&raw mut *record).cast(), wake.into());
    }
    Some(())
}

/// Copies as much as fits, and says so in `text`.
#[inline(always)]
fn copy<const ROOM: usize>(memory: impl Memory, to: &mut [u8; ROOM], text: &mut Text, address: u64) {
    text.len = text.len.min(ROOM as u32 - 4);
    // SAFETY: the mask keeps the length within `to`. The read is volatile so that it is not optimised away.
    let copied = unsafe {
        let len = core::ptr::read_volatile(&text.len) & (ROOM as u32 - 1);
        memory.copy(to.as_mut_ptr().cast::<c_void>(), len, address)
    };
    if !copied {
        *text = Text { len: 0, width: 0 };
    }
}
