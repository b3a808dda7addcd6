//! Checks what is read from instructions against the tables that the compiler wrote for the same code.

use std::process::Command;

use gimli::UnwindContext;

use super::{files, mapped, output_of};
use crate::address::LinkAddress;
use crate::event::Waiting;
use crate::unwind::code::Code;
use crate::unwind::cursor::Position;
use crate::unwind::shape::{Saved, Shape};

/// Takes every seventh instruction of a toolchain's C library.
fn check_c_library(toolchain: &str) {
    let library = output_of(Command::new(format!("{toolchain}-gcc")).arg("-print-file-name=libc.so.6"));
    let listing = output_of(Command::new(format!("{toolchain}-objdump")).args(["-d", "--no-show-raw-insn", &library]));
    let binary = files().binary(&mapped(library), Waiting::Allowed).unwrap().unwrap();
    let mut context = UnwindContext::new();
    let (mut asked, mut agreed, mut wrong) = (0, 0, Vec::new());
    let mut position = Position::Interrupted;
    for (index, (address, text)) in listing.lines().filter_map(|line| line.split_once(":\t")).enumerate() {
        let ip = LinkAddress(u64::from_str_radix(address.trim(), 16).unwrap());
        let calls = text.starts_with("call") || text.starts_with("bl\t") || text.starts_with("blr");
        let position = std::mem::replace(&mut position, if calls { Position::InCall } else { Position::Interrupted });
        let address = LinkAddress(ip.0 - position.look_back());
        // Padding is never run, and so has whatever row came before.
        let is_padding = position == Position::Interrupted && (text.contains("nop") || text.contains("%ax,%ax"));
        let Some(entry) = binary.cfi.entry(address).unwrap().filter(|_| index % 7 == 0 && !is_padding) else {
            continue;
        };
        let row = entry.row(address, &mut context).unwrap();
        let Some(truth) = Shape::from_row(binary.arch, row, entry.common().return_address_register()) else { continue };
        asked += 1;
        // A frame can be described from either pointer, and a value may be both in its register and on the stack.
        let compatible = |a, b| a == b || !matches!((a, b), (Saved::At(_), Saved::At(_)));
        match Code::with(&binary, Waiting::Allowed, |code| code.shape_from_return(ip, position)).unwrap() {
            Some(found)
                if (found.base != truth.base || found.offset == truth.offset)
                    && compatible(found.return_address, truth.return_address)
                    && compatible(found.frame_pointer, truth.frame_pointer) =>
            {
                agreed += 1;
            }
            Some(found) => wrong.push(format!("{ip:?} {position:?}: {found:?}, not {truth:?}")),
            None => {}
        }
    }
    println!("{toolchain}: of {asked}, {agreed} agree and {} differ", wrong.len());
    // Some differences remain on x86_64. In use, the return address that a scan leads to is checked as well.
    assert!(agreed > asked * 9 / 10 && wrong.len() < asked / 1000, "{agreed} of {asked} agree: {wrong:#?}");
}

#[test]
fn x86_64_scans_agree_with_the_compiler() {
    check_c_library("x86_64-linux-gnu");
}

#[test]
fn aarch64_scans_agree_with_the_compiler() {
    check_c_library("aarch64-linux-gnu");
}
