//! What to do with a frame, given only where in its file it stands.

use super::EndReason;
use super::fast::ShapeId;
use super::go;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    /// The tables give a plain shape.
    Ordinary(ShapeId),
    /// The tables need expressions, or other registers.
    Full,
    /// No tables, but the instructions from here to a return give the shape.
    Proven(ShapeId),
    /// No tables and no way to a return, but what looks like the function's prologue gives a shape.
    Prologue(ShapeId),
    /// Nothing is known: try the frame pointer.
    FramePointer,
    /// The same, because the file cannot be read.
    FileUnavailable,
    /// The trampoline that a signal handler returns to, with the kernel's signal frame at the stack pointer.
    SignalReturn,
    /// Just after `clone`, where the parent is about to return and the child has no caller.
    AfterClone,
    Go(go::Special),
    /// LuaJIT's interpreter, whose tables give this shape even where a trace has enlarged its frame.
    LuaJit(ShapeId),
    Root,
    /// A root whose address was put on a new stack, and which never called anything.
    PlantedRoot,
    Stop(EndReason),
}

/// What comes just before an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Preceding {
    Call,
    Syscall,
    /// Nothing, but it is where signal handlers or fibers return to.
    Trampoline,
    Other,
    /// The memory is executable, and no file holds its bytes.
    Unreadable,
}
