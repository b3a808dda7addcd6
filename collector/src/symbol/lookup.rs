//! Answers one batch of addresses in one binary, from the best source that has each.

use std::ops::Range;
use std::sync::Arc;

use super::demangle::Demangler;
use super::plt::{self, Target};
use super::wanted::Wanted;
use super::{FileSymbols, Resolved, SourceFrame, SymbolLevel, table};
use crate::address::{FileOffset, LinkAddress};
use crate::binary::{Binary, DebugFinder, DebugSearch, Elf, Located, SymbolTable, Unusable, mini_debug_info, watchdog};

/// When the file cannot be read, the error holds names made from offsets, and the reason.
pub fn resolve(
    binary: &Arc<Binary>,
    search: &Arc<DebugSearch>,
    level: SymbolLevel,
    offsets: &[FileOffset],
) -> Result<FileSymbols, FileSymbols> {
    let job = (binary.clone(), search.clone(), offsets.to_vec());
    let outcome = watchdog::watch(binary.file.elf.contents.device(), move || {
        let (binary, search, offsets) = job;
        Lookup { binary: &binary, finder: DebugFinder::new(&binary.file, &search), level, fault: None }.run(&offsets)
    });
    outcome.flatten().map_err(|reason| FileSymbols {
        resolved: offsets.iter().map(|&offset| unnamed(binary, offset)).collect(),
        has_lines: false,
        advice: Some(reason.to_string()),
    })
}

struct Lookup<'a> {
    binary: &'a Binary,
    finder: DebugFinder<'a>,
    level: SymbolLevel,
    /// The first thing that could not be read. The other sources are still used.
    fault: Option<Unusable>,
}

type Names = Vec<Option<Arc<str>>>;

impl Lookup<'_> {
    fn run(mut self, offsets: &[FileOffset]) -> Result<FileSymbols, Unusable> {
        let binary = self.binary;
        let elf = &*binary.file.elf;
        let links = offsets.iter().filter_map(|&offset| Some(binary.link_address(offset)?.0));
        let wanted = Wanted::new(links);
        let has_symbols = matches!(SymbolTable::full(elf), Ok(Some(_)));
        let needs_debug_file = !has_symbols || self.level == SymbolLevel::Lines && !elf.has_dwarf();
        let debug_file = needs_debug_file.then(|| self.finder.separate()).flatten();

        let names = self.names(debug_file.as_ref(), &wanted);
        let mut demangler = Demangler::default();
        let resolved: Vec<_> = (offsets.iter())
            .map(|&offset| {
                let index = binary.link_address(offset).map(|address| wanted.first_from(address.0));
                let Some(name) = index.and_then(|index| names[index].as_ref()) else { return unnamed(binary, offset) };
                let frame =
                    SourceFrame { name: demangler.demangle(name), system_name: name.clone(), ..SourceFrame::default() };
                Resolved { frames: vec![frame], named: true }
            })
            .collect();
        for file in debug_file.iter().chain([&binary.file]) {
            file.elf.contents.check_unchanged()?;
        }
        Ok(FileSymbols { resolved, has_lines: false, advice: self.fault.map(|fault| fault.to_string()) })
    }

    fn names(&mut self, debug_file: Option<&Located>, wanted: &Wanted) -> Names {
        let elf = &*self.binary.file.elf;
        let stubs = plt::targets(elf, wanted);
        let pickers = stubs.iter().filter_map(|(_, target)| match target {
            Target::PickedBy(address) => Some(*address),
            Target::Named(_) => None,
        });
        let all = Wanted::new(wanted.addresses().iter().copied().chain(pickers));
        let found = self.names_in_tables(debug_file, &all);
        let name_at = |address| found[all.first_from(address)].clone();
        let mut names: Names = wanted.addresses().iter().map(|&address| name_at(address)).collect();
        for (index, target) in stubs {
            let target = match target {
                Target::Named(name) => Some(name.into()),
                Target::PickedBy(address) => name_at(address),
            };
            names[index] = target.map(|target| format!("{target}@plt").into());
        }
        names
    }

    fn names_in_tables(&mut self, debug_file: Option<&Located>, wanted: &Wanted) -> Names {
        let elf = &*self.binary.file.elf;
        let mut names = vec![None; wanted.len()];
        for elf in [elf].into_iter().chain(debug_file.map(|file| &*file.elf)) {
            self.add_names(&mut names, elf, SymbolTable::full(elf), wanted);
        }
        self.add_names(&mut names, elf, SymbolTable::dynamic(elf), wanted);
        if names.contains(&None)
            && let Some(mini) = self.note(mini_debug_info(elf)).flatten()
        {
            self.add_names(&mut names, &mini, SymbolTable::full(&mini), wanted);
        }
        names
    }

    fn add_names(
        &mut self,
        names: &mut Names,
        elf: &Elf,
        table: Result<Option<SymbolTable>, Unusable>,
        wanted: &Wanted,
    ) {
        let Some(table) = self.note(table).flatten() else { return };
        let missing = wanted.addresses().iter().zip(&*names).filter(|(_, name)| name.is_none());
        let missing = Wanted::new(missing.map(|(&address, _)| address));
        if missing.is_empty() {
            return;
        }
        let binary = self.binary;
        let found = self.note(table::names(elf, &table, &missing, &|address| function_at(binary, address)));
        for (&address, name) in missing.addresses().iter().zip(found.unwrap_or_default()) {
            names[wanted.first_from(address)] = name;
        }
    }

    fn note<T>(&mut self, outcome: Result<T, Unusable>) -> Option<T> {
        outcome.inspect_err(|&fault| self.fault = self.fault.or(Some(fault))).ok()
    }
}

fn function_at(binary: &Binary, address: u64) -> Option<Range<u64>> {
    binary.cfi.function_containing(LinkAddress(address)).map(|function| function.start.0..function.end.0)
}

/// Named for the start of its function, so that its samples stay together, if unwind tables say where that is.
fn unnamed(binary: &Binary, offset: FileOffset) -> Resolved {
    let function = binary.link_address(offset).and_then(|address| binary.cfi.function_containing(address));
    let start = function.and_then(|function| binary.file.elf.file_offset(function.start)).unwrap_or(offset);
    let file = binary.path().file_name().unwrap_or_default().to_string_lossy();
    let name: Arc<str> = format!("{file}+{:#x}", start.0).into();
    Resolved {
        frames: vec![SourceFrame { name: name.clone(), system_name: name, ..SourceFrame::default() }],
        named: false,
    }
}
