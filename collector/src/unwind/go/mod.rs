//! Rules for Go code. Its table gives the size of every frame; only the runtime's ways between stacks need more.

mod switch;

pub use switch::{Progress, step};

use super::cursor::{Position, stack_pointer};
use super::fast::Shapes;
use super::rule::Rule;
use super::shape::{Saved, Shape};
use crate::address::LinkAddress;
use crate::binary::Binary;
use crate::binary::go::GoFunction;
use crate::event::Arch;

/// This far into an assembly function, its frame is set up and the stack pointer has not been moved otherwise.
const PROLOGUE: u32 = 16;

/// A frame of the runtime's whose caller may be on another stack, or was not left by a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Special {
    role: Role,
    frame_size: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Role {
    /// Runs a function on the system stack, and comes back.
    SystemStack,
    /// Leaves the goroutine for the scheduler, for good.
    EnterScheduler,
    /// Leaves the goroutine to grow its stack, or to be preempted.
    MoreStack,
    /// Makes another goroutine the thread's.
    Execute,
    /// Jumps into the thread's goroutine.
    Resume,
    CallC,
    /// Where C enters Go.
    CalledByC,
    /// Takes a call from C to the goroutine's stack.
    Callback,
    /// What that calls once it is there.
    CallbackBody,
    /// Moves the stack pointer to call the vDSO or the C library, but leaves the frame pointer.
    Realigned,
    /// A signal handler made it look as if the interrupted code had called this.
    Injected,
    SignalHandler,
    Clone,
}

/// `None` outside Go code.
pub fn classify(binary: &Binary, address: LinkAddress, position: Position, shapes: &mut Shapes) -> Option<Rule> {
    let function = binary.go.as_ref()?.function_at(address)?;
    let (arch, size) = (binary.arch, function.frame_size(function.offset)?);
    let name = function.name()?;
    if function.is_assembly() && matches!(name, b"runtime.sigreturn" | b"runtime.sigreturn__sigaction") {
        return Some(Rule::SignalReturn);
    }
    if size < 0 {
        // It has taken its return address off the stack: around `vfork`, or at the end of `asyncPreempt`.
        let lifted = arch == Arch::X86_64 && size == -8 && name.ends_with(b".rawVforkSyscall");
        let shape = Shape { offset: 0, return_address: Saved::In(12), ..Shape::at_entry(arch) };
        return Some(if lifted { Rule::Ordinary(shapes.intern(shape)) } else { Rule::Stop(switch::LOST) });
    }
    let ordinary = |shapes: &mut Shapes| Some(Rule::Ordinary(shapes.intern(shape(arch, size)?)));
    match role(name, function.is_assembly()) {
        // The table counts the room that is made for C below the saved return address.
        Some(role @ Role::Realigned) if arch == Arch::Aarch64 && Some(size) > function.frame_size(PROLOGUE) => {
            Some(Rule::Go(Special { role, frame_size: function.frame_size(PROLOGUE)?.try_into().ok()? }))
        }
        Some(Role::Realigned) if position == Position::Interrupted && is_in_prologue_or_epilogue(&function, size) => {
            ordinary(shapes)
        }
        Some(role) => Some(Rule::Go(Special { role, frame_size: size.try_into().ok()? })),
        None if function.is_top_frame() || is_entry_point(name) => Some(Rule::Root),
        // A call before there is a frame is the one that asks for more stack.
        None if function.writes_stack_pointer() && (size > 0 || position != Position::InCall) => {
            Some(Rule::FramePointer)
        }
        None => ordinary(shapes),
    }
}

/// The compiler's wrappers around assembly functions bear the same names, and are ordinary.
fn role(name: &[u8], is_assembly: bool) -> Option<Role> {
    Some(match (name.strip_prefix(b"runtime.").unwrap_or(name), is_assembly) {
        (b"execute", false) => Role::Execute,
        (b"cgocallbackg", false) => Role::CallbackBody,
        (b"sigpanic", false) | (b"sigpanic0" | b"asyncPreempt" | b"debugCallV2", true) => Role::Injected,
        (_, false) => return None,
        (b"systemstack", _) => Role::SystemStack,
        (b"mcall", _) => Role::EnterScheduler,
        (b"morestack" | b"morestack_noctxt", _) => Role::MoreStack,
        (b"gogo", _) => Role::Resume,
        (b"asmcgocall", _) => Role::CallC,
        (b"crosscall2", _) => Role::CalledByC,
        (b"cgocallback", _) => Role::Callback,
        (b"nanotime1" | b"walltime" | b"time.now" | b"vgetrandom1" | b"sigfwd", _) => Role::Realigned,
        (b"callCgoMmap" | b"callCgoMunmap" | b"callCgoSigaction", _) => Role::Realigned,
        (b"sigtramp" | b"cgoSigtramp", _) => Role::SignalHandler,
        (b"clone", _) => Role::Clone,
        _ => return None,
    })
}

/// These lack the flag that marks other roots.
fn is_entry_point(name: &[u8]) -> bool {
    matches!(name, b"_rt0_amd64_linux" | b"_rt0_amd64" | b"_rt0_arm64_linux")
}

/// There the frame pointer may be the caller's, and the stack pointer is where the table says.
fn is_in_prologue_or_epilogue(function: &GoFunction<'_>, size: i32) -> bool {
    const LAST_ADJUSTMENT: u32 = 4;
    size == 0
        || function.offset < PROLOGUE
        || function.frame_size(function.offset.saturating_add(LAST_ADJUSTMENT)) != Some(size)
}

/// On aarch64 the return address is at the bottom of a frame, and the frame pointer is saved just below it.
fn shape(arch: Arch, size: i32) -> Option<Shape> {
    let base = stack_pointer(arch);
    let below = size.checked_add(8)?;
    Some(match arch {
        _ if size == 0 => Shape::at_entry(arch),
        Arch::Aarch64 => {
            Shape { base, offset: size, return_address: Saved::At(-size), frame_pointer: Saved::At(-below) }
        }
        _ => Shape { base, offset: below, ..Shape::frame_record(arch) },
    })
}
