//! The walk up a stack: applies each frame's rule, and decides what to believe and why to stop.

use std::ops::RangeInclusive;

use super::classify::{Process, Rules};
use super::cursor::{Cursor, Failure, Position, Step, frame_pointer};
use super::fast::ShapeId;
use super::lookahead::{Lookahead, Search};
use super::recall::Recall;
use super::rule::{Preceding, Rule};
use super::shape::Shape;
use super::{EndReason, Frame, go, luajit, signal, sve, unchanged};
use crate::address::RunAddress;
use crate::event::{Arch, SliceEnd, StackSlice, UserStack, WouldWait};

/// Only unwind rules that read nothing from the stack can make more frames than the copy has words.
const SPARE_FRAMES: usize = 64;
/// Signal handlers and calls from Go to C and back move between stacks.
const MAX_STACK_SWITCHES: usize = 256;
/// A new goroutine's.
const SMALLEST_STACK: u64 = 2048;
/// No code is mapped in the first page, or above the widest user address space.
const USER_ADDRESSES: RangeInclusive<u64> = 0x1000..=(1 << 56) - 1;

/// Where a walk has been. It is kept between samples only for its memory.
#[derive(Default)]
pub struct Trail {
    pub frames: Vec<Frame>,
    /// The stack pointers of each upward run of frames, save the current one.
    runs: Vec<RangeInclusive<u64>>,
}

impl Trail {
    pub fn clear(&mut self) {
        self.frames.clear();
        self.runs.clear();
    }
}

pub fn walk(
    rules: &mut Rules,
    recall: &mut Recall,
    trail: &mut Trail,
    process: Process<'_>,
    stack: &UserStack<'_>,
) -> Result<EndReason, WouldWait> {
    let cursor = Cursor::new(stack, process.space.address_mask(stack.registers.arch));
    let checkpoint = Checkpoint { cursor: cursor.clone(), frames: 0, runs: 0, run_start: cursor.sp() };
    let run_start = cursor.sp();
    let mut walk =
        Walk { rules, recall, trail, process, stack, run_start, cursor, checkpoint, in_full_until: 0, signalled: None };
    match walk.run() {
        Ok(()) if walk.cursor.guessed => Ok(EndReason::CompleteGuessed),
        Ok(()) => Ok(EndReason::Complete),
        Err(Failure::End(reason)) => Ok(reason),
        Err(Failure::UnknownRegister | Failure::UnknownVectorLength) => Ok(EndReason::NoUnwindInfo),
        Err(Failure::WouldWait) => Err(WouldWait),
    }
}

struct Walk<'a> {
    rules: &'a mut Rules,
    recall: &'a mut Recall,
    trail: &'a mut Trail,
    process: Process<'a>,
    stack: &'a UserStack<'a>,
    cursor: Cursor,
    /// The lowest stack pointer of the current run.
    run_start: u64,
    /// The last frame before which no fast step has dropped a register.
    checkpoint: Checkpoint,
    /// The first this many frames are unwound with all registers.
    in_full_until: usize,
    /// The last frame so far that a signal interrupted: its index, and its registers.
    signalled: Option<(usize, Cursor)>,
}

struct Checkpoint {
    cursor: Cursor,
    frames: usize,
    runs: usize,
    run_start: u64,
}

impl Walk<'_> {
    /// `Ok` means that a root was reached.
    fn run(&mut self) -> Result<(), Failure> {
        // The kernel also claims a system call while it enters a handler or a new program, or restarts the call.
        if self.stack.in_syscall && self.rules.preceding(&self.process, self.cursor.ip)? == Some(Preceding::Syscall) {
            self.cursor.position = Position::InSyscall;
            self.checkpoint.cursor.position = Position::InSyscall;
        }
        let max_frames = self.stack.bytes.len() / 8 + SPARE_FRAMES;
        while self.trail.frames.len() < max_frames {
            if self.trail.frames.len() >= self.in_full_until && self.trail.runs.is_empty() {
                self.recall.repeat(&mut self.cursor, self.stack, &mut self.trail.frames);
            }
            let (ip, sp, position) = (self.cursor.ip, self.cursor.sp(), self.cursor.position);
            let Some(rule) = self.rules.at(&self.process, &self.cursor)? else { return self.stop_outside_code() };
            self.trail.frames.push(Frame { address: self.cursor.address(), sp });
            let stepped_fast = matches!(rule, Rule::Ordinary(shape)
                if self.trail.frames.len() > self.in_full_until.max(usize::from(self.may_be_new_thread()))
                    && self.rules.shapes.step(shape, &mut self.cursor, self.stack));
            if let (true, Rule::Ordinary(shape), Position::InCall) = (stepped_fast, rule, position) {
                self.recall.note(ip, sp, self.rules.shapes.get(shape), &self.cursor, false);
            } else if !stepped_fast {
                let mut outcome = self.step(rule);
                if matches!(outcome, Err(Failure::UnknownRegister)) && self.trail.frames.len() <= self.in_full_until {
                    outcome = self.step_with_unchanged_registers(rule);
                }
                match outcome {
                    Ok(Step::Moved) => {}
                    Ok(Step::Root) => return Ok(()),
                    Err(Failure::UnknownRegister) if self.trail.frames.len() > self.in_full_until => {
                        self.redo_in_full();
                        continue;
                    }
                    Err(failure) => return self.stop_unless_root(failure),
                }
            }
            if !stepped_fast && matches!(rule, Rule::Go(_) | Rule::SignalReturn) {
                self.check_switch(sp, position)?;
            } else if self.cursor.sp() <= sp || !self.trail.runs.is_empty() {
                self.check_for_cycle(sp, position)?;
            }
            if !stepped_fast && self.trail.frames.len() == self.in_full_until {
                let (frames, runs) = (self.trail.frames.len(), self.trail.runs.len());
                self.checkpoint = Checkpoint { cursor: self.cursor.clone(), frames, runs, run_start: self.run_start };
            }
        }
        Err(EndReason::CorruptStack.into())
    }

    #[inline(never)]
    fn step(&mut self, rule: Rule) -> Result<Step, Failure> {
        let arch = self.cursor.arch;
        match rule {
            Rule::Ordinary(_) | Rule::Proven(_) if self.is_new_thread()? => return Ok(Step::Root),
            Rule::Ordinary(shape) => {
                let in_full = self.trail.frames.len() <= self.in_full_until && !self.cursor.sp_is_loose;
                match in_full.then(|| self.rules.full_step(&self.process, &mut self.cursor, self.stack)) {
                    // The shape may have come from a runtime's own tables.
                    None | Some(Err(Failure::End(EndReason::NoUnwindInfo))) => {
                        self.rules.shapes.get(shape).apply(&mut self.cursor, self.stack)?;
                    }
                    Some(outcome) => return outcome,
                }
            }
            Rule::Full => match self.rules.full_step(&self.process, &mut self.cursor, self.stack) {
                Err(Failure::UnknownVectorLength) => self.guess(sve::guess_caller)?,
                outcome => return outcome,
            },
            Rule::Proven(_) | Rule::Prologue(_) | Rule::FramePointer => match self.step_without_tables(rule) {
                Err(Failure::End(_)) if self.rules.may_be_in_trace(&self.process, &self.cursor)? => {
                    self.guess(luajit::guess_caller)?;
                }
                outcome => outcome?,
            },
            Rule::LuaJit(shape) if self.leads_to_call(shape)? => return self.step(Rule::Ordinary(shape)),
            Rule::LuaJit(_) => self.guess(luajit::guess_caller)?,
            Rule::FileUnavailable => self.follow_frame_pointer(EndReason::FileUnavailable)?,
            Rule::SignalReturn => {
                self.look_up_at_ip();
                signal::step(&mut self.cursor, self.stack)?;
                self.signalled = Some((self.trail.frames.len(), self.cursor.clone()));
            }
            Rule::AfterClone if self.cursor.get(0)? == 0 => return Ok(Step::Root),
            Rule::AfterClone => Shape::at_entry(arch).apply(&mut self.cursor, self.stack)?,
            Rule::Go(special) => return go::step(special, &mut self.cursor, self.stack),
            Rule::Root => return Ok(Step::Root),
            Rule::PlantedRoot => {
                self.look_up_at_ip();
                return Ok(Step::Root);
            }
            Rule::Stop(reason) => return Err(reason.into()),
        }
        Ok(Step::Moved)
    }

    /// The last try at a frame whose rule needs a register that the tables of its callees do not give.
    #[cold]
    fn step_with_unchanged_registers(&mut self, rule: Rule) -> Result<Step, Failure> {
        let sampled = || (0, Cursor::new(self.stack, u64::MAX));
        let (first, interrupted) = self.signalled.clone().unwrap_or_else(sampled);
        let callees = self.trail.frames.get(first..self.trail.frames.len() - 1).unwrap_or_default();
        unchanged::recover(self.rules, &self.process, &interrupted, callees, &mut self.cursor)?;
        match (rule, self.step(rule)) {
            (Rule::Proven(_), Err(Failure::UnknownRegister)) => self.step(Rule::FramePointer),
            // The table may be wrong to rely on the register, which a callee may have overwritten before it was sampled.
            (Rule::Full, Ok(Step::Moved)) if !self.follows_call(self.cursor.ip)? => Err(EndReason::NoUnwindInfo.into()),
            (_, outcome) => outcome,
        }
    }

    /// Whether an address can be a return address, as far as the code before it can be read.
    fn follows_call(&mut self, ip: u64) -> Result<bool, WouldWait> {
        let preceding = self.rules.preceding(&self.process, ip)?;
        Ok(matches!(preceding, Some(Preceding::Call | Preceding::Trampoline | Preceding::Unreadable)))
    }

    /// Whether a shape leads from the cursor to a return address.
    fn leads_to_call(&mut self, shape: ShapeId) -> Result<bool, Failure> {
        let mut caller = self.cursor.clone();
        self.rules.shapes.get(shape).apply(&mut caller, self.stack)?;
        Ok(self.follows_call(caller.ip)?)
    }

    /// Moves the cursor to the caller that `search` finds likeliest.
    fn guess(&mut self, search: Search) -> Result<(), Failure> {
        let mut lookahead = Lookahead { rules: self.rules, process: &self.process, stack: self.stack };
        self.cursor = search(&mut lookahead, &self.cursor)?.ok_or(EndReason::NoUnwindInfo)?;
        self.cursor.guessed = true;
        Ok(())
    }

    /// A trampoline is returned to at its first byte, so the byte before belongs to something else.
    fn look_up_at_ip(&mut self) {
        if let (Position::InCall, Some(frame)) = (self.cursor.position, self.trail.frames.last_mut()) {
            frame.address = RunAddress(self.cursor.ip);
        }
    }

    /// On aarch64 the tables for `clone` describe the parent alone. The child has zero in x0 and the call's
    /// number still in x8.
    #[inline]
    fn may_be_new_thread(&self) -> bool {
        let registers = &self.stack.registers;
        registers.arch == Arch::Aarch64 && matches!(registers.general[..9], [0, 1..=u64::MAX, .., 220 | 435])
    }

    fn is_new_thread(&self) -> Result<bool, WouldWait> {
        Ok(self.trail.frames.len() == 1
            && self.may_be_new_thread()
            && self.process.inspect(&self.cursor, |code, ip| code.is_after_clone(ip))? == Some(true))
    }

    fn step_without_tables(&mut self, rule: Rule) -> Result<(), Failure> {
        let (ip, sp) = (self.cursor.ip, self.cursor.sp());
        let repeatable = self.cursor.position == Position::InCall && !self.cursor.sp_is_loose;
        let (shape, guessed) = if let Rule::Proven(id) | Rule::Prologue(id) = rule {
            let shape = self.rules.shapes.get(id);
            match self.try_shape(shape) {
                Err(Failure::End(EndReason::NoUnwindInfo)) => {
                    return self.follow_frame_pointer(EndReason::NoUnwindInfo);
                }
                outcome => outcome?,
            }
            // A root's return address is in one place on the stack, so to land on it bears a prologue out.
            (shape, rule == Rule::Prologue(id) && self.rules.at(&self.process, &self.cursor)? != Some(Rule::Root))
        } else {
            self.follow_frame_pointer(EndReason::NoUnwindInfo)?;
            (Shape::frame_record(self.cursor.arch), true)
        };
        self.cursor.guessed |= guessed;
        if repeatable && !self.cursor.sp_is_loose {
            self.recall.note(ip, sp, shape, &self.cursor, guessed);
        }
        Ok(())
    }

    /// Applies a shape that no table vouches for, provided that it leads up the stack to a place where a call was made.
    fn try_shape(&mut self, shape: Shape) -> Result<(), Failure> {
        let mut caller = self.cursor.clone();
        shape.apply(&mut caller, self.stack).map_err(|failure| match failure {
            Failure::End(EndReason::UnreadableStack) => EndReason::NoUnwindInfo.into(),
            failure => failure,
        })?;
        let upwards =
            caller.sp() >= self.cursor.sp().saturating_add(u64::from(self.cursor.position == Position::InCall));
        // Code that was mapped unseen looks like any other number, and so cannot be told from a bad guess.
        if !(upwards && self.follows_call(caller.ip)?) {
            return Err(EndReason::NoUnwindInfo.into());
        }
        self.cursor = caller;
        Ok(())
    }

    fn follow_frame_pointer(&mut self, otherwise: EndReason) -> Result<(), Failure> {
        let arch = self.cursor.arch;
        let fp = self.cursor.get(frame_pointer(arch)).ok().filter(|&fp| fp % 8 == 0 && fp >= self.cursor.sp());
        fp.ok_or(otherwise)?;
        self.try_shape(Shape::frame_record(arch)).map_err(|failure| match failure {
            Failure::End(EndReason::NoUnwindInfo) => otherwise.into(),
            failure => failure,
        })?;
        self.cursor.guessed = true;
        // On aarch64 a frame record may lie anywhere in its frame.
        self.cursor.sp_is_loose = arch == Arch::Aarch64;
        Ok(())
    }

    /// Goes back to recover the registers that fast steps passed over. No frame is redone twice.
    fn redo_in_full(&mut self) {
        self.in_full_until = self.trail.frames.len();
        self.cursor = self.checkpoint.cursor.clone();
        self.run_start = self.checkpoint.run_start;
        self.trail.frames.truncate(self.checkpoint.frames);
        self.trail.runs.truncate(self.checkpoint.runs);
    }

    /// After a step that may have changed stacks. One that jumps upwards passes over memory that is still to be walked.
    fn check_switch(&mut self, callee_sp: u64, callee: Position) -> Result<(), EndReason> {
        let sp = self.cursor.sp();
        if sp == callee_sp && callee != Position::InCall && self.trail.frames.len() == 1 {
            return Ok(());
        }
        if sp.saturating_sub(callee_sp) >= SMALLEST_STACK {
            self.trail.runs.push(self.run_start..=callee_sp);
            self.run_start = sp;
        }
        self.check_for_cycle(callee_sp, callee)
    }

    /// A step may go down, to another stack, but never to a part of a stack that has been walked.
    #[cold]
    fn check_for_cycle(&mut self, callee_sp: u64, callee: Position) -> Result<(), EndReason> {
        let sp = self.cursor.sp();
        let frameless = sp == callee_sp && callee != Position::InCall && self.cursor.position == Position::InCall;
        if sp <= callee_sp && !frameless {
            self.trail.runs.push(self.run_start..=callee_sp);
            self.run_start = sp;
        }
        if self.trail.runs.len() > MAX_STACK_SWITCHES || self.trail.runs.iter().any(|run| run.contains(&sp)) {
            return Err(EndReason::CorruptStack);
        }
        Ok(())
    }

    /// The cursor has left executable memory. Only an interrupted frame is known to have been there.
    #[cold]
    fn stop_outside_code(&mut self) -> Result<(), Failure> {
        let ip = self.cursor.ip;
        if self.trail.frames.is_empty() {
            self.trail.frames.push(Frame { address: self.cursor.address(), sp: self.cursor.sp() });
            return Err(EndReason::Unmapped.into());
        }
        if ip == 0 && self.cursor.arch == Arch::Aarch64 && self.is_at_top_of_stack() {
            return Ok(());
        }
        let is_aligned = self.cursor.arch != Arch::Aarch64 || ip.is_multiple_of(4);
        let could_be_code = is_aligned && USER_ADDRESSES.contains(&ip) && self.stack.word(ip).is_none();
        self.stop_unless_root(if could_be_code { EndReason::Unmapped } else { EndReason::CorruptStack }.into())
    }

    /// Whether no frame is left. musl's entry point clears the link register and goes on by tail calls alone.
    fn is_at_top_of_stack(&self) -> bool {
        // A copy of the main stack ends with the count of arguments, which the first stack pointer points to.
        let top = self.cursor.sp().wrapping_add(8);
        let ends_there = |slice: &StackSlice| slice.start.wrapping_add(slice.len.into()) == top;
        self.stack.slices.iter().any(|slice| slice.end == SliceEnd::Top && ends_there(slice))
    }

    /// Some roots have tables that claim a caller. That is worth a look at their code only once the claim fails.
    #[cold]
    fn stop_unless_root(&mut self, failure: Failure) -> Result<(), Failure> {
        let (Failure::End(_), Some(last)) = (failure, self.trail.frames.last()) else { return Err(failure) };
        let mut at_last = self.cursor.clone();
        (at_last.ip, at_last.position) = (last.address.0, Position::Interrupted);
        match self.process.inspect(&at_last, |code, address| code.is_in_known_root(address))? {
            Some(true) => Ok(()),
            _ => Err(failure),
        }
    }
}
