//! Knows a build of CPython by the symbols that it exports, which even a stripped one keeps for its extensions.

use std::collections::BTreeMap;
use std::ops::Range;

use bytes::Bytes;
use memchr::memmem;

use super::layout;
use crate::address::LinkAddress;
use crate::binary::{Binary, Elf, Symbol, SymbolTable};
use crate::event::Arch;
use crate::memory_budget;
use crate::runtime::wire::{Link, Plan, link};

const MAX_NAMES: usize = 64 << 20;
const MAX_NAMES_IN_AGENT: usize = 32 << 20;
const MAX_INTERPRETER: u64 = 1 << 20;
/// `PY_RELEASE_LEVEL_GAMMA`. Structures change until the first release candidate.
const CANDIDATE: u32 = 0xc;

const SYMBOLS: [&str; 8] = [
    "_PyEval_EvalFrameDefault",
    "_PyRuntime",
    "PyCode_Type",
    "Py_Version",
    // New in 3.10, and in 3.9.
    "PyIter_Send",
    "PyFrame_GetCode",
    // Only with `Py_TRACE_REFS`, which until 3.12 moves every field of every object.
    "_Py_ForgetReference",
    "PyEval_EvalCode",
];

pub fn examine(binary: &Binary) -> Result<Option<Plan>, String> {
    let elf = &*binary.file.elf;
    let tables = [(SymbolTable::dynamic(elf), ".dynstr"), (SymbolTable::full(elf), ".strtab")];
    let mut found = tables.into_iter().filter_map(|(table, names)| defined(elf, &table.ok()??, names));
    let Some([eval, runtime, Some(code_type), version, since_10, since_9, traces, _]) =
        found.find(|&[.., any_version]| any_version.is_some())
    else {
        return Ok(None);
    };
    let read = |symbol: Option<Symbol>, size| -> Option<Bytes> {
        elf.loaded_from(LinkAddress(symbol?.address))?.read_up_to(0, size).ok()
    };
    let (minor, level) = match read(version, 4).as_deref() {
        Some(&[release, _, minor, 3]) => (minor.into(), u32::from(release >> 4)),
        _ if version.is_some() => (0, CANDIDATE),
        _ => (8 + u32::from(since_9.is_some()) + u32::from(since_10.is_some()), CANDIDATE),
    };
    let refuse = |what: &str| Err(format!("it is {what}"));
    if binary.arch != Arch::HOST {
        return refuse("not a 64-bit build for this processor");
    } else if level < CANDIDATE {
        return refuse("an alpha or a beta");
    } else if traces.is_some() && minor < 13 {
        return refuse("built with Py_TRACE_REFS");
    }
    let python = match layout::of(minor, &read(runtime, 1024).unwrap_or_default()) {
        Ok(layout) => layout,
        Err(what) => return refuse(what),
    };
    let Some((eval, runtime)) = eval.zip(runtime) else { return refuse("built without the symbols that we need") };
    let hot = eval.address..eval.address.saturating_add(eval.size.min(MAX_INTERPRETER));
    let cold = read(Some(eval), hot.end - hot.start).and_then(|code| cold_part(binary, &hot, &code));
    let part = |Range { start, end }| Link { value: start, offset: (end - start) as u32, kind: link::INTERPRETER };
    log::debug!("{} is CPython 3.{minor}: {python:?}, cold part {cold:x?}", binary.path().display());
    Ok(Some(Plan {
        root: runtime.address,
        code_type: code_type.address,
        interpreter: [hot, cold.unwrap_or_default()].map(part),
        runtime: 0,
        version: minor,
        python,
    }))
}

/// Those of [`SYMBOLS`] that the file defines.
fn defined(elf: &Elf, table: &SymbolTable, names: &str) -> Option<[Option<Symbol>; SYMBOLS.len()]> {
    let limit = memory_budget::choose(MAX_NAMES, MAX_NAMES_IN_AGENT);
    let names = elf.stored(elf.section(names)?).ok()?.read_up_to(0, limit as u64).ok()?;
    let mut wanted = BTreeMap::new();
    for (index, name) in SYMBOLS.iter().enumerate() {
        wanted.extend(memmem::find_iter(&names, &format!("{name}\0")).take(64).map(|at| (at as u32, index)));
    }
    let mut found = [None; SYMBOLS.len()];
    let note = |symbol: Symbol| {
        if let Some(&index) = wanted.get(&symbol.name).filter(|_| symbol.section != 0) {
            found[index] = Some(symbol);
        }
    };
    table.for_each(note).ok().map(|()| found)
}

/// On x86_64, GCC moves a function's unlikely paths elsewhere, and a stripped file has no name for that place. It is
/// where the conditional jumps lead that leave the function. Bytes that only look like one lead all over.
fn cold_part(binary: &Binary, hot: &Range<u64>, code: &[u8]) -> Option<Range<u64>> {
    const LEAST_JUMPS: usize = 8;
    let mut jumps: BTreeMap<(u64, u64), usize> = BTreeMap::new();
    for at in memchr::memchr_iter(0x0f, code).filter(|_| binary.arch == Arch::X86_64) {
        let Some(&[_, 0x80..=0x8f, a, b, c, d]) = code[at..].first_chunk() else { continue };
        let target = hot.start.wrapping_add(at as u64 + 6).wrapping_add_signed(i32::from_le_bytes([a, b, c, d]).into());
        if !hot.contains(&target)
            && let Some(function) = binary.cfi.function_containing(LinkAddress(target))
        {
            *jumps.entry((function.start.0, function.end.0)).or_default() += 1;
        }
    }
    let ((start, end), count) = jumps.into_iter().max_by_key(|&(_, count)| count)?;
    (count >= LEAST_JUMPS && end.checked_sub(start)? <= MAX_INTERPRETER).then_some(start..end)
}
