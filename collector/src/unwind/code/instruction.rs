//! An instruction, reduced to what it does to registers, to the stack and to the flow of control.

/// Registers go by DWARF number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    None,
    Add {
        to: u8,
        from: u8,
        amount: i32,
    },
    Load {
        to: u8,
        base: u8,
        offset: i32,
    },
    /// `from` is `None` for a value that is of no interest.
    Store {
        from: Option<u8>,
        base: u8,
        offset: i32,
    },
    /// Every register in the mask may have changed.
    Clobber(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    Next,
    /// With its target, if it is direct.
    Call(Option<u64>),
    Jump(u64),
    /// To the target, or on to the next instruction.
    Branch(u64),
    /// Returns, or jumps through the GOT to a function that will. The effects leave the registers as the caller
    /// will see them, with the return address in [`RETURN_ADDRESS`].
    Leave,
    /// A trap, a jump through a register or a table, or bytes that are no instruction.
    Unknown,
}

/// aarch64's link register, a number that x86_64 has no general register for.
pub const RETURN_ADDRESS: u8 = crate::unwind::cursor::LINK;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Instruction {
    pub length: u8,
    /// In order.
    pub effects: [Effect; 3],
    pub flow: Flow,
}

impl Instruction {
    pub fn new<const N: usize>(length: usize, effects: [Effect; N], flow: Flow) -> Self {
        let mut all = [Effect::None; 3];
        all[..N].copy_from_slice(&effects);
        Self { length: length as u8, effects: all, flow }
    }
}
