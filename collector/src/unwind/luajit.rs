//! LuaJIT on x86_64.
//!
//! One row of its tables covers the whole interpreter, and is wrong for the frameless helpers and the entry points in
//! it. A compiled trace has no tables and no frame pointer. The interpreter jumps to it, and it enlarges the
//! interpreter's frame by an amount that only LuaJIT's heap records.

use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use memchr::memmem;

use super::classify::Process;
use super::code::Code;
use super::cursor::{Cursor, Position, stack_pointer};
use super::lookahead::{Ahead, Lookahead};
use super::shape::Shape;
use crate::address::LinkAddress;
use crate::binary::cfi::CfiEntry;
use crate::event::{Arch, Mapping, WouldWait};

/// The interpreter's row as it is encoded: 80 bytes, with %rbp, %rbx, %r15 and %r14 saved in an order that no compiler uses.
const ROW: [u8; 10] = [0x0e, 0x50, 0x86, 2, 0x83, 3, 0x8f, 4, 0x8e, 5];
/// The entry that holds that row holds nothing else but its header.
const MAX_ENTRY_BYTES: usize = 48;
const INTERPRETER_FRAME: i32 = 80;
/// That frame, a trace's 256 spill slots, and all registers as they are saved when a trace exits.
const MAX_FRAME: i32 = 1536;
/// How each entry point builds the frame: push %rbp; push %rbx; push %r15; push %r14; sub $40,%rsp.
const PROLOGUE: [u8; 10] = [0x55, 0x53, 0x41, 0x57, 0x41, 0x56, 0x48, 0x83, 0xec, 0x28];
/// Where those instructions start.
const PROLOGUE_STEPS: [usize; 5] = [0, 1, 2, 4, 6];
/// Traces are placed where a relative jump reaches the interpreter.
const JUMP_RANGE: u64 = 1 << 31;
/// How many of a process's mappings are searched for the interpreter.
const MAX_MAPPINGS: usize = 4096;

pub fn is_interpreter(entry: &CfiEntry<'_>) -> bool {
    entry.encoded().len() <= MAX_ENTRY_BYTES && memmem::find(entry.encoded(), &ROW).is_some()
}

/// The shape of a frame that was interrupted at `ip` in the interpreter, if its instructions give one.
pub fn shape_from_code(code: &mut Code<'_>, ip: LinkAddress) -> Option<Shape> {
    let bytes: [u8; PROLOGUE.len()] = code.bytes(ip.0);
    let entry = Shape::at_entry(Arch::X86_64);
    match PROLOGUE_STEPS.iter().position(|&start| bytes.starts_with(&PROLOGUE[start..])) {
        Some(0) => Some(entry),
        Some(pushed) => Some(frame_of(entry.offset + 8 * pushed as i32)),
        None => code.shape_from_return(ip, Position::Interrupted),
    }
}

/// Whether anonymous code can be traces, as LuaJIT is near it: in the program itself, or in a library named for Lua.
pub fn may_hold_traces(process: &Process<'_>, code: &Mapping) -> Result<bool, WouldWait> {
    for mapping in process.space.mappings().take(MAX_MAPPINGS) {
        let is_program = process.space.program().is_some_and(|program| Arc::ptr_eq(program, &mapping.file));
        let name = mapping.file.path.file_name().unwrap_or_default().as_bytes();
        if mapping.start.0.abs_diff(code.start.0) < JUMP_RANGE
            && (is_program || memmem::find(name, b"lua").is_some())
            && let Ok(binary) = process.files.binary(&mapping.file, process.waiting)?
            && binary.cfi.encoded().any(|table| memmem::find(table, &ROW).is_some())
        {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Guesses the caller of an enlarged frame: the nearest return address from which the tables lead on.
///
/// Spill slots may still hold return addresses from the interpreter's earlier calls. The way on from such an address
/// breaks where the interpreter's own return address lay, because a register is saved there on entry to a trace.
pub fn guess_caller(lookahead: &mut Lookahead<'_>, cursor: &Cursor) -> Result<Option<Cursor>, WouldWait> {
    let limit = cursor.sp().saturating_add(MAX_FRAME as u64);
    // A frame ends at a multiple of 16, wherever its stack pointer is.
    let least = 16 - (cursor.sp() % 16) as i32;
    for size in (least..=MAX_FRAME).step_by(16) {
        let mut caller = cursor.clone();
        if frame_of(size).apply(&mut caller, lookahead.stack).is_err() {
            break;
        }
        let mut outer = caller.clone();
        let mut ahead = lookahead.step(&mut outer)?;
        if ahead == Ahead::Generated {
            continue;
        }
        while ahead == Ahead::Moved && outer.sp() <= limit {
            ahead = lookahead.step(&mut outer)?;
        }
        match ahead {
            // A smaller frame is no trace's, but that of other generated code, about which nothing is known.
            Ahead::Moved | Ahead::End => return Ok((size >= INTERPRETER_FRAME).then_some(caller)),
            Ahead::Broken => {}
            // Either these frames are stale, or a trace has called another JIT's code through them. Nothing says which.
            Ahead::Generated => break,
        }
    }
    Ok(None)
}

/// A frame of this size that begins as the interpreter's does.
fn frame_of(size: i32) -> Shape {
    Shape { base: stack_pointer(Arch::X86_64), offset: size, ..Shape::frame_record(Arch::X86_64) }
}
