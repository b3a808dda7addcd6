//! Pieces of the C libraries and the kernel that lack tables, or have misleading ones, known by their bytes.

use super::Code;
use super::instruction::Flow;
use crate::address::LinkAddress;
use crate::unwind::cursor::Position;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Landmark {
    /// Calls `rt_sigreturn`.
    SignalReturn,
    /// Parts the parent of a `clone` from the child.
    AfterClone,
    /// Calls a new thread's function.
    ThreadStart,
    /// Where a function started by `makecontext` returns to.
    FiberStart,
}

/// Matches any byte.
const ANY: u16 = 0x100;

const X86_64: &[(Landmark, &[u16])] = &[
    // mov $15,%rax; syscall. Then the same with %eax.
    (Landmark::SignalReturn, &[0x48, 0xc7, 0xc0, 0x0f, 0, 0, 0, 0x0f, 0x05]),
    (Landmark::SignalReturn, &[0xb8, 0x0f, 0, 0, 0, 0x0f, 0x05]),
    // glibc: syscall; test %rax,%rax; jl; jz over the ret; ret
    (Landmark::AfterClone, &[0x0f, 0x05, 0x48, 0x85, 0xc0, 0x7c, ANY, 0x74, 0x01, 0xc3]),
    // musl: xor %ebp,%ebp; pop %rdi; call *%r9; then exit; hlt
    (
        Landmark::ThreadStart,
        &[0x31, 0xed, 0x5f, 0x41, 0xff, 0xd1, 0x89, 0xc7, 0x31, 0xc0, 0xb0, 0x3c, 0x0f, 0x05, 0xf4],
    ),
    // musl: syscall; test %eax,%eax; jnz; and the start of the above
    (Landmark::AfterClone, &[0x0f, 0x05, 0x85, 0xc0, 0x75, ANY, 0x31, 0xed, 0x5f]),
    // glibc: mov %rbx,%rsp; mov (%rsp),%rdi; test %rdi,%rdi
    (Landmark::FiberStart, &[0x48, 0x89, 0xdc, 0x48, 0x8b, 0x3c, 0x24, 0x48, 0x85, 0xff]),
];

const AARCH64: &[(Landmark, &[u16])] = &[
    // mov x8,#139; svc 0
    (Landmark::SignalReturn, &[0x68, 0x11, 0x80, 0xd2, 0x01, 0, 0, 0xd4]),
    // musl: ldp x1,x0,[sp],#16; blr x1; mov x8,#93; svc 0
    (Landmark::ThreadStart, &[0xe1, 0x03, 0xc1, 0xa8, 0x20, 0, 0x3f, 0xd6, 0xa8, 0x0b, 0x80, 0xd2, 0x01, 0, 0, 0xd4]),
];

/// glibc's `svc 0; cmp x0,#0; b.eq`, and musl's `svc 0; cbz x0` over a `ret`.
const AARCH64_AFTER_CLONE: [&[u16]; 2] = [
    &[0x01, 0, 0, 0xd4, 0x1f, 0, 0, 0xf1, ANY, ANY, 0, 0x54],
    &[0x01, 0, 0, 0xd4, 0x40, 0, 0, 0xb4, 0xc0, 0x03, 0x5f, 0xd6],
];

/// How glibc's `__startcontext` begins: `cbnz x19`, or `mov x0,x19; cbnz x0`, which may follow a `nop` or `bti`.
const AARCH64_FIBER_START: [&[u16]; 3] = [
    &[ANY, 0, 0, 0xb5],
    &[0xe0, 0x03, 0x13, 0xaa, ANY, ANY, ANY, 0xb5],
    &[ANY, ANY, 0x03, 0xd5, 0xe0, 0x03, 0x13, 0xaa, ANY, ANY, ANY, 0xb5],
];

/// The longest entry stub, the dynamic loader's, has some twenty.
const MAX_STUB_INSTRUCTIONS: usize = 40;

impl Code<'_> {
    pub fn landmark(&mut self, ip: LinkAddress, position: Position) -> Option<Landmark> {
        let landmarks = if self.is_aarch64() { AARCH64 } else { X86_64 };
        let found = landmarks.iter().find(|(landmark, pattern)| {
            let mut distances = match (landmark, position) {
                (Landmark::SignalReturn | Landmark::FiberStart, Position::InCall) => 0..1,
                (Landmark::AfterClone, Position::InCall) => 0..0,
                // Before the system call there is no child yet.
                (Landmark::AfterClone, _) => 2..pattern.len(),
                (_, Position::Interrupted) => 0..pattern.len(),
                (_, Position::InSyscall | Position::InCall) => 1..pattern.len() + 1,
            };
            distances.any(|distance| self.matches(ip.0.wrapping_sub(distance as u64), pattern))
        });
        found.map(|(landmark, _)| *landmark)
    }

    /// Whether an aarch64 instruction pointer is between a `clone` and the branch that parts parent from child.
    pub fn is_after_clone(&mut self, ip: LinkAddress) -> bool {
        AARCH64_AFTER_CLONE
            .iter()
            .any(|pattern| [4, 8].iter().any(|back| self.matches(ip.0.wrapping_sub(*back), pattern)))
    }

    /// Whether an address is one that is put on stacks without a call.
    pub(super) fn is_trampoline(&mut self, ip: LinkAddress) -> bool {
        matches!(self.landmark(ip, Position::InCall), Some(Landmark::SignalReturn | Landmark::FiberStart))
            || self.binary.cfi.function_containing(ip).is_some_and(|function| function.start == ip)
                && self.is_aarch64()
                && AARCH64_FIBER_START.iter().any(|pattern| self.matches(ip.0, pattern))
    }

    /// Whether an address is in a root whose tables do not say that it is one.
    pub fn is_in_known_root(&mut self, address: LinkAddress) -> bool {
        self.binary.cfi.function_containing(address).is_some_and(|function| {
            self.landmark(function.start, Position::InCall) == Some(Landmark::FiberStart)
                || function.start == self.binary.entry && self.is_in_entry_stub(address)
        })
    }

    /// Whether an address is in the straight run of code at the file's entry point, and that never returns. Older
    /// linkers give a shared library the entry point of whichever function comes first.
    pub fn is_in_entry_stub(&mut self, address: LinkAddress) -> bool {
        let entry = self.binary.entry;
        if entry.0 == 0 || address.0.wrapping_sub(entry.0) > 16 * MAX_STUB_INSTRUCTIONS as u64 {
            return false;
        }
        let (mut at, mut called) = (entry.0, None);
        for _ in 0..MAX_STUB_INSTRUCTIONS {
            let instruction = self.decode(at);
            at = at.wrapping_add(instruction.length.into());
            match instruction.flow {
                _ if at > address.0 => return self.shape_from_return(entry, Position::Interrupted).is_none(),
                Flow::Call(target) => called = target,
                Flow::Next | Flow::Branch(_) => {}
                Flow::Jump(_) | Flow::Leave | Flow::Unknown => break,
            }
            // musl's stub ends with a call to the function that follows it.
            if called == Some(at) {
                break;
            }
        }
        false
    }

    fn matches(&mut self, address: u64, pattern: &[u16]) -> bool {
        let bytes: [u8; 16] = self.bytes(address);
        pattern.iter().zip(bytes).all(|(&wanted, byte)| wanted == ANY || wanted == u16::from(byte))
    }
}
