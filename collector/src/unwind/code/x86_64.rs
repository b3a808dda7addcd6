//! Decodes x86_64 as far as a scan needs: each instruction's length, and all that it does to %rsp and %rbp.

use super::instruction::{Effect, Flow, Instruction, RETURN_ADDRESS};
use crate::unwind::rule::Preceding;

/// From the number in an instruction to DWARF's.
const DWARF: [u8; 16] = [0, 2, 1, 3, 7, 6, 4, 5, 8, 9, 10, 11, 12, 13, 14, 15];
const SP: u8 = 7;
const FP: u8 = 6;
/// An instruction is taken to change all of these, which spares listing the operands that it only implies.
const ALL_OTHERS: u32 = 0xffff & !(1 << SP | 1 << FP);

/// `before` holds the bytes that end at `address`, and `bytes` those that start there.
pub fn decode(before: &[u8; 16], bytes: &[u8; 16], address: u64) -> Instruction {
    match Fields::parse(bytes) {
        Some(fields) if bytes[..2] != [0, 0] => fields.interpret(before, address),
        _ => Instruction::new(1, [], Flow::Unknown),
    }
}

pub fn preceding(before: [u8; 8]) -> Preceding {
    let is_call = |length: usize| {
        let mut bytes = [0; 16];
        bytes[..length].copy_from_slice(&before[8 - length..]);
        matches!(bytes[0], 0xe8 | 0xff)
            && matches!(decode(&[0; 16], &bytes, 0), Instruction { flow: Flow::Call(_), length: found, .. }
                if usize::from(found) == length)
    };
    match before {
        _ if (2..=7).any(is_call) => Preceding::Call,
        [.., 0x0f, 0x05] => Preceding::Syscall,
        _ => Preceding::Other,
    }
}

/// Whether `before` looks like a return, a jump, a call, a trap or padding, and `first` like no more padding.
pub fn could_start_function(before: [u8; 8], first: [u8; 1]) -> bool {
    let ends = matches!(
        before,
        [.., 0xc3 | 0xcc | 0x90 | 0xf4]
            | [0, 0, 0, 0, 0, 0, 0, 0]
            | [.., 0xeb, _]
            | [.., 0x0f, 0x0b]
            | [.., 0xff, 0xe0..=0xe7]
            | [.., 0xe8 | 0xe9, _, _, _, _]
            | [.., 0x0f, 0x1f, 0]
            | [.., 0x0f, 0x1f, 0x40, 0]
            | [.., 0x0f, 0x1f, 0x44, 0, 0]
            | [.., 0x0f, 0x1f, 0x80, 0, 0, 0, 0]
            | [0x0f, 0x1f, 0x84, 0, 0, 0, 0, 0]
    );
    ends && !matches!(first, [0 | 0x0f | 0x66 | 0x90 | 0xcc])
}

/// The second operand of a ModRM byte.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Operand {
    Register(u8),
    Based(u8, i32),
    RipRelative,
    #[default]
    Other,
}

/// Registers here are numbered as in instructions.
#[derive(Default)]
struct Fields {
    length: usize,
    /// 0 for one-byte opcodes, then 1, 2 and 3 for those after `0f`, `0f 38` and `0f 3a`.
    map: u8,
    opcode: u8,
    rex: u8,
    narrow: bool,
    repeat: bool,
    /// The extra register of a VEX or EVEX prefix.
    vex: Option<u8>,
    register: u8,
    operand: Operand,
    immediate: i32,
}

impl Fields {
    fn parse(bytes: &[u8; 16]) -> Option<Self> {
        let mut rest = &bytes[..15];
        let mut fields = Self::default();
        fields.parse_opcode(&mut rest)?;
        if fields.has_modrm() {
            fields.parse_modrm(&mut rest)?;
        }
        fields.immediate = signed(&mut rest, fields.immediate_size()?)?;
        fields.length = 15 - rest.len();
        Some(fields)
    }

    fn parse_opcode(&mut self, rest: &mut &[u8]) -> Option<()> {
        let mut next = || rest.split_off_first().copied();
        (self.map, self.opcode) = loop {
            match next()? {
                0x66 => self.narrow = true,
                0xf3 => self.repeat = true,
                0x26 | 0x2e | 0x36 | 0x3e | 0x64 | 0x65 | 0x67 | 0xf0 | 0xf2 => {}
                rex @ 0x40..=0x4f => self.rex = rex,
                0x0f => match next()? {
                    0x38 => break (2, next()?),
                    0x3a => break (3, next()?),
                    opcode => break (1, opcode),
                },
                prefix @ (0xc4 | 0xc5 | 0x62) => {
                    let first = next()?;
                    let (map, last) = if prefix == 0xc5 { (1, first) } else { (first & 7, next()?) };
                    self.rex = 0x40 | !first >> 5 & if prefix == 0xc5 { 4 } else { 7 };
                    (self.vex, self.repeat) = (Some(!last >> 3 & 15), last & 3 == 2);
                    if prefix == 0x62 {
                        next()?;
                    }
                    break (Some(map).filter(|&map| map != 0)?, next()?);
                }
                opcode => break (0, opcode),
            }
        };
        Some(())
    }

    fn has_modrm(&self) -> bool {
        match (self.map, self.opcode) {
            (0, opcode @ ..0x40) => opcode & 4 == 0,
            (0, 0x63 | 0x69 | 0x6b | 0x80..=0x8f | 0xc0 | 0xc1 | 0xc6 | 0xc7 | 0xd0..=0xd3 | 0xd8..=0xdf) => true,
            (0, opcode) => matches!(opcode, 0xf6 | 0xf7 | 0xfe | 0xff),
            (1, 0x77) => false,
            (1, 0x05..=0x0b | 0x30..=0x37 | 0x80..=0x8f | 0xa0..=0xa2 | 0xa8..=0xaa | 0xc8..=0xcf) => {
                self.vex.is_some()
            }
            _ => true,
        }
    }

    fn parse_modrm(&mut self, rest: &mut &[u8]) -> Option<()> {
        let modrm = *rest.split_off_first()?;
        let (mode, mut base, mut indexed) = (modrm >> 6, modrm & 7, false);
        self.register = modrm >> 3 & 7 | (self.rex & 4) << 1;
        if mode != 3 && base == 4 {
            let sib = *rest.split_off_first()?;
            (base, indexed) = (sib & 7, sib >> 3 & 7 != 4 || self.rex & 2 != 0);
        }
        let baseless = mode == 0 && base == 5;
        let displacement = signed(rest, if baseless { 4 } else { [0, 1, 4, 0][usize::from(mode)] })?;
        base |= (self.rex & 1) << 3;
        self.operand = match mode {
            3 => Operand::Register(base),
            0 if modrm & 7 == 5 => Operand::RipRelative,
            _ if baseless || indexed => Operand::Other,
            _ => Operand::Based(base, displacement),
        };
        Some(())
    }

    /// `None` for an opcode that does not exist in 64-bit mode.
    fn immediate_size(&self) -> Option<usize> {
        let full = if self.narrow && !self.is_wide() { 2 } else { 4 };
        Some(match (self.map, self.opcode) {
            (0, opcode @ ..0x40) => *[0, 0, 0, 0, 1, full].get(usize::from(opcode & 7))?,
            (0, 0x60 | 0x61 | 0x82 | 0x9a | 0xce | 0xd4..=0xd6 | 0xea) => return None,
            (0, 0x6a | 0x6b | 0x70..=0x80 | 0x83 | 0xa8 | 0xb0..=0xb7 | 0xc0 | 0xc1 | 0xc6 | 0xcd | 0xe0..=0xe7) => 1,
            (0, 0xeb) | (1, 0x70..=0x73 | 0xa4 | 0xac | 0xba | 0xc2 | 0xc4..=0xc6) | (3, _) => 1,
            (0, 0xb8..=0xbf) if self.is_wide() => 8,
            (0, 0x68 | 0x69 | 0x81 | 0xa9 | 0xb8..=0xbf | 0xc7) => full,
            (0, 0xe8 | 0xe9) | (1, 0x80..=0x8f) => 4,
            (0, 0xa0..=0xa3) => 8,
            (0, 0xc2 | 0xca) => 2,
            (0, 0xc8) => 3,
            (0, 0xf6) if self.extension() < 2 => 1,
            (0, 0xf7) if self.extension() < 2 => full,
            _ => 0,
        })
    }

    fn is_wide(&self) -> bool {
        self.rex & 8 != 0
    }

    /// For some opcodes, the register field picks the operation.
    fn extension(&self) -> u8 {
        self.register & 7
    }

    /// For others, the opcode holds a register.
    fn register_in_opcode(&self) -> u8 {
        self.opcode & 7 | (self.rex & 1) << 3
    }

    fn interpret(&self, before: &[u8; 16], address: u64) -> Instruction {
        let Self { length, immediate, operand, .. } = *self;
        let target = address.wrapping_add(length as u64).wrapping_add_signed(immediate.into());
        let dwarf = |register: u8| DWARF[usize::from(register)];
        let add = |to, from, amount| Effect::Add { to, from, amount };
        let one = |effect| Instruction::new(length, [effect], Flow::Next);
        let goes = |flow| Instruction::new(length, [], flow);
        let push = |from| {
            Instruction::new(length, [Effect::Store { from, base: SP, offset: -8 }, add(SP, SP, -8)], Flow::Next)
        };
        let pop = |to| [add(SP, SP, 8), Effect::Load { to, base: SP, offset: -8 }];
        let leave = |above: i32, popped: i32| {
            let load = Effect::Load { to: RETURN_ADDRESS, base: SP, offset: above };
            Instruction::new(length, [load, add(SP, SP, above + 8 + popped)], Flow::Leave)
        };
        let (register, wide) = (dwarf(self.register), self.is_wide());
        match (self.map, self.opcode, self.extension(), operand) {
            _ if self.vex.is_some() => one(self.clobbers()),
            (0, 0x50..=0x57, ..) => push(Some(dwarf(self.register_in_opcode()))),
            (0, 0x68 | 0x6a | 0x9c, ..) | (0, 0xff, 6, _) => push(None),
            (0, 0x58..=0x5f, ..) => Instruction::new(length, pop(dwarf(self.register_in_opcode())), Flow::Next),
            (0, 0x8f | 0x9d, ..) => Instruction::new(length, [add(SP, SP, 8), self.clobbers()], Flow::Next),
            (0, 0xc9, ..) => Instruction::new(length, [add(SP, FP, 8), pop(FP)[1]], Flow::Next),
            (0, 0x81 | 0x83, 0, Operand::Register(to)) if wide => one(add(dwarf(to), dwarf(to), immediate)),
            (0, 0x81 | 0x83, 5, Operand::Register(to)) if wide => {
                one(add(dwarf(to), dwarf(to), immediate.wrapping_neg()))
            }
            (0, 0x89, _, Operand::Register(to)) if wide => one(add(dwarf(to), register, 0)),
            (0, 0x8b, _, Operand::Register(from)) if wide => one(add(register, dwarf(from), 0)),
            (0, 0x8d, _, Operand::Based(from, amount)) if wide => one(add(register, dwarf(from), amount)),
            (0, 0x8b, _, Operand::Based(base, offset)) if wide => {
                one(Effect::Load { to: register, base: dwarf(base), offset })
            }
            (0, 0x89, _, Operand::Based(base @ (4 | 5), offset)) if wide => {
                one(Effect::Store { from: Some(register), base: dwarf(base), offset })
            }
            // musl's `vfork` keeps its return address in %rdx across these two.
            (0, 0xb8..=0xbf, ..) => one(Effect::Clobber(1 << dwarf(self.register_in_opcode()))),
            (1, 0x05, ..) => one(Effect::Clobber(1 << 0 | 1 << 2 | 1 << 11)),
            (0, 0xc3, ..) => leave(0, 0),
            (0, 0xc2, ..) => leave(0, immediate & 0xffff),
            // A PLT's first entry pushes a second word, on top of the symbol's, and the resolver takes both.
            (0, 0xff, 4, Operand::RipRelative) => leave(if before[10..12] == [0xff, 0x35] { 16 } else { 0 }, 0),
            (0, 0xe8, ..) => goes(Flow::Call(Some(target))),
            (0, 0xff, 2, _) => goes(Flow::Call(None)),
            (0, 0xe9 | 0xeb, ..) => goes(Flow::Jump(target)),
            (0, 0x70..=0x7f | 0xe0..=0xe3, ..) | (1, 0x80..=0x8f, ..) => goes(Flow::Branch(target)),
            (0, 0xc8 | 0xca..=0xcc | 0xcf | 0xf1 | 0xf4, ..) | (0, 0xff, 3.., _) => goes(Flow::Unknown),
            (1, 0x0b | 0xa0 | 0xa1 | 0xa8 | 0xa9 | 0xb9 | 0xff, ..) => goes(Flow::Unknown),
            _ => one(self.clobbers()),
        }
    }

    fn clobbers(&self) -> Effect {
        let register = Some(self.register);
        let operand = if let Operand::Register(number) = self.operand { Some(number) } else { None };
        let (opcode, extension, legacy) = (self.opcode, self.extension(), self.vex.is_none());
        let written = match (self.map, opcode) {
            (0, ..0x38) if opcode & 4 == 0 => [if opcode & 2 == 0 { operand } else { register }, None],
            (0, 0x63 | 0x69 | 0x6b | 0x8a | 0x8b | 0x8d) => [register, None],
            (0, 0x80..=0x83) if extension != 7 => [operand, None],
            (0, 0x86 | 0x87) => [register, operand],
            (0, 0x88 | 0x89 | 0x8c | 0x8f | 0xc0 | 0xc1 | 0xc6 | 0xc7 | 0xd0..=0xd3 | 0xfe | 0xff) => [operand, None],
            (0, 0xf6 | 0xf7) if matches!(extension, 2 | 3) => [operand, None],
            (0, 0x90..=0x97 | 0xb0..=0xb7) | (1, 0xc8..=0xcf) => [Some(self.register_in_opcode()), None],
            (1, 0x2c | 0x2d | 0x50 | 0xc5 | 0xd7) | (3, 0xf0) => [register, None],
            (1, 0x93) if !legacy => [register, None],
            (1, 0x7e) if !self.repeat => [operand, None],
            (1, 0x40..=0x4f | 0xaf | 0xb6..=0xb8 | 0xbc..=0xbf) if legacy => [register, None],
            (1, 0x90..=0x9f | 0xa4 | 0xa5 | 0xab..=0xad | 0xb0 | 0xb1 | 0xb3 | 0xbb | 0xc7) if legacy => {
                [operand, None]
            }
            (1, 0xba) if extension != 4 => [operand, None],
            (1, 0xc0 | 0xc1) => [register, operand],
            (2, 0xf3) => [self.vex, None],
            (2, 0xf6) => [register, self.vex],
            (2, 0xf0..=0xf7) => [register, None],
            (3, 0x14..=0x17) => [operand, None],
            _ => [None, None],
        };
        // Without a REX prefix, the byte registers 4 to 7 are %ah to %bh.
        let bytewise = match (self.map, opcode) {
            (0, 0xb0..=0xb7) | (1, 0x90..=0x9f | 0xb0 | 0xc0) => true,
            (0, ..0x40 | 0x80..=0x8a | 0xc0..) => opcode & 1 == 0,
            _ => false,
        };
        let named = written.into_iter().flatten().filter(|_| !bytewise || self.rex != 0);
        Effect::Clobber(named.fold(ALL_OTHERS, |mask, number| mask | 1 << DWARF[usize::from(number)]))
    }
}

/// Takes a little-endian number of `size` bytes. Only sizes up to 4 keep their value.
fn signed(rest: &mut &[u8], size: usize) -> Option<i32> {
    Some(match *rest.split_off(..size)? {
        [byte] => (byte as i8).into(),
        [a, b] => i16::from_le_bytes([a, b]).into(),
        [a, b, c, d] => i32::from_le_bytes([a, b, c, d]),
        _ => 0,
    })
}
