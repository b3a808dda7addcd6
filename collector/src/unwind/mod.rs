//! Registers and a stack slice to frames and an end reason. No I/O of its own.
//!
//! Each address is classified once into a [`rule::Rule`], and [`walk`] applies one rule a frame.

mod classify;
mod code;
mod cursor;
mod end_reason;
mod fast;
mod full;
mod go;
mod lookahead;
mod luajit;
mod memo;
mod recall;
mod rule;
mod shape;
mod signal;
mod sve;
#[cfg(test)]
mod tests;
mod unchanged;
mod walk;

use std::sync::Arc;

pub use end_reason::EndReason;

use crate::address::RunAddress;
use crate::binary::Files;
use crate::event::{Arch, Pid, UserStack, Waiting, WouldWait};
use crate::process::AddressSpace;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frame {
    /// The address to look up: a return address less one, or the very instruction of an interrupted frame.
    pub address: RunAddress,
    /// The stack pointer while this frame was innermost.
    pub sp: u64,
}

pub struct Unwound<'a> {
    /// Innermost first.
    pub frames: &'a [Frame],
    pub end: EndReason,
}

/// One thread's unwinder, with its caches. It holds no binary between samples.
pub struct Unwinder {
    files: Arc<Files>,
    /// Made for the architecture of the first stack, since a source has only one.
    rules: Option<classify::Rules>,
    recall: recall::Recall,
    trail: walk::Trail,
}

impl Unwinder {
    pub fn new(files: Arc<Files>) -> Self {
        Self { files, rules: None, recall: recall::Recall::new(), trail: walk::Trail::default() }
    }

    pub fn unwind(
        &mut self,
        tid: Pid,
        stack: &UserStack<'_>,
        space: &AddressSpace,
        waiting: Waiting,
    ) -> Result<Unwound<'_>, WouldWait> {
        let arch = stack.registers.arch;
        self.trail.clear();
        let end = if arch == Arch::Other {
            let sp = stack.registers.general[arch.stack_pointer()];
            self.trail.frames.push(Frame { address: RunAddress(stack.registers.ip), sp });
            EndReason::UnsupportedArchitecture
        } else {
            self.rules.take_if(|rules| rules.arch() != arch || rules.shapes.is_full());
            let rules = self.rules.get_or_insert_with(|| classify::Rules::new(arch));
            let process = classify::Process { files: &self.files, space, waiting };
            self.recall.begin(tid, space.epoch());
            let end = walk::walk(rules, &mut self.recall, &mut self.trail, process, stack)?;
            self.recall.finish();
            end
        };
        Ok(Unwound { frames: &self.trail.frames, end })
    }
}
