//! The steps that no table vouches for. Each is taken only if it leads to a place where a call was made.

use super::Walk;
use crate::event::{Arch, WouldWait};
use crate::unwind::cursor::{Cursor, Failure, Position, Step, frame_pointer};
use crate::unwind::fast::ShapeId;
use crate::unwind::lookahead::{Lookahead, Search};
use crate::unwind::rule::{Preceding, Rule};
use crate::unwind::shape::Shape;
use crate::unwind::{EndReason, luajit, unchanged};

impl Walk<'_> {
    pub(super) fn step_without_tables(&mut self, rule: Rule) -> Result<(), Failure> {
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

    pub(super) fn follow_frame_pointer(&mut self, otherwise: EndReason) -> Result<(), Failure> {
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

    /// The last try at a frame whose rule needs a register that the tables of its callees do not give.
    #[cold]
    pub(super) fn step_with_unchanged_registers(&mut self, rule: Rule) -> Result<Step, Failure> {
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

    /// Follows the row of LuaJIT's interpreter, unless a trace has enlarged the frame.
    pub(super) fn step_from_luajit(&mut self, shape: ShapeId) -> Result<Step, Failure> {
        let mut caller = self.cursor.clone();
        self.rules.shapes.get(shape).apply(&mut caller, self.stack)?;
        match self.rules.preceding(&self.process, caller.ip)? {
            Some(Preceding::Call | Preceding::Trampoline) => {}
            // A register that an exiting trace has saved there can point into generated code too.
            Some(Preceding::Unreadable) => self.cursor.guessed = true,
            _ => return self.guess(luajit::guess_caller).map(|()| Step::Moved),
        }
        self.step(Rule::Ordinary(shape))
    }

    /// Moves the cursor to the caller that `search` finds likeliest.
    pub(super) fn guess(&mut self, search: Search) -> Result<(), Failure> {
        let mut lookahead = Lookahead { rules: self.rules, process: &self.process, stack: self.stack };
        self.cursor = search(&mut lookahead, &self.cursor)?.ok_or(EndReason::NoUnwindInfo)?;
        self.cursor.guessed = true;
        Ok(())
    }
}
