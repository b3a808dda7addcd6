//! The step out of a signal handler, through the registers that the kernel saved on the stack.

use super::cursor::{self, Cursor, Failure, Position};
use crate::event::{Arch, UserStack};

/// The registers of x86_64's `struct sigcontext`, in its order, by DWARF number.
const X86_64_ORDER: [u8; 16] = [8, 9, 10, 11, 12, 13, 14, 15, 5, 4, 6, 3, 1, 0, 2, 7];
/// The stack pointer is at `struct ucontext`, whose flags, link and stack come first.
const X86_64_REGISTERS: u64 = 40;
/// It is at `struct rt_sigframe`: a `siginfo`, `struct ucontext` as far as `uc_mcontext`, and the fault's address.
const AARCH64_REGISTERS: u64 = 128 + 176 + 8;

/// Moves the cursor from the trampoline to the interrupted frame, or leaves it alone.
pub fn step(cursor: &mut Cursor, stack: &UserStack<'_>) -> Result<(), Failure> {
    let aarch64 = cursor.arch == Arch::Aarch64;
    let (offset, count) = if aarch64 { (AARCH64_REGISTERS, 32) } else { (X86_64_REGISTERS, 16) };
    let saved = |index: u8| cursor::read(stack, cursor.sp().wrapping_add(offset + 8 * u64::from(index)));
    let mut interrupted = cursor.clone();
    for index in 0..count {
        interrupted.set(if aarch64 { index } else { X86_64_ORDER[usize::from(index)] }, Some(saved(index)?));
    }
    interrupted.ip = saved(count)?;
    interrupted.position = Position::Interrupted;
    *cursor = interrupted;
    Ok(())
}
