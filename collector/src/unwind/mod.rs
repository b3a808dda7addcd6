//! Registers and a stack slice to frames and an end reason. No I/O of its own.

use std::sync::Arc;

use crate::address::RunAddress;
use crate::binary::Files;
use crate::event::{Pid, UserStack, Waiting, WouldWait};
use crate::process::AddressSpace;

/// Why a stack ends where it does. The names are stable.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum EndReason {
    Complete,
    CompleteGuessed,
    InExec,
    InExit,
    Unmapped,
}

impl EndReason {
    pub fn name(self) -> &'static str {
        match self {
            Self::Complete => "complete",
            Self::CompleteGuessed => "complete-guessed",
            Self::InExec => "in-exec",
            Self::InExit => "in-exit",
            Self::Unmapped => "unmapped",
        }
    }

    /// Whether the stack's outermost frame is to blame, for want of its file or its unwind tables.
    pub fn blames_last_file(self) -> bool {
        false
    }
}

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

/// One thread's unwinder, with its caches.
pub struct Unwinder {
    frames: Vec<Frame>,
}

impl Unwinder {
    pub fn new(_files: Arc<Files>) -> Self {
        Self { frames: Vec::new() }
    }

    pub fn unwind(
        &mut self,
        _tid: Pid,
        stack: &UserStack<'_>,
        _space: &AddressSpace,
        _waiting: Waiting,
    ) -> Result<Unwound<'_>, WouldWait> {
        let registers = &stack.registers;
        self.frames =
            vec![Frame { address: RunAddress(registers.ip), sp: registers.general[registers.arch.stack_pointer()] }];
        Ok(Unwound { frames: &self.frames, end: EndReason::Unmapped })
    }
}
