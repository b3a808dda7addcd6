//! Names addresses from PLT stubs and from every symbol table that a binary and its debug file have.

use std::ops::Range;
use std::sync::Arc;

use foldhash::HashMap;
use object::elf::{STB_LOCAL, STT_FILE, STT_FUNC};

use super::notes::{Notes, Source};
use super::plt::{self, Target};
use super::table;
use super::wanted::Wanted;
use crate::address::LinkAddress;
use crate::binary::{Binary, Elf, Located, SymbolTable, Unusable, mini_debug_info};

const MAX_KEPT_MINI: u64 = 4 << 20;
const MAX_FILE_NAME: usize = 255;
const MAX_FILES: usize = 1 << 16;

/// The linker's name for each wanted address.
pub type Names = Vec<Option<Arc<str>>>;

/// Also gives the first thing that could not be read. The other tables are still used.
pub fn find(
    binary: &Binary,
    debug_file: Option<&Located>,
    wanted: &Wanted,
    notes: &mut Notes,
) -> (Names, Option<Unusable>) {
    let mut search = Search { binary, notes, fault: None };
    (search.names(debug_file, wanted), search.fault)
}

/// The source files of static functions that share a name, by the indices of their addresses. A symbol table has these
/// even where there is no DWARF, but without their folders. So a second `util.c` is given as `util.c#2`.
pub fn files_of_namesakes<'a>(
    mut holders: impl Iterator<Item = &'a Elf>,
    wanted: &Wanted,
    names: &Names,
) -> Vec<(usize, Arc<str>)> {
    // The addresses of one function share one allocation of its name, which so stands for the function.
    let mut first_functions: HashMap<&str, (*const u8, bool)> = HashMap::default();
    for name in names.iter().flatten().filter(|name| !name.ends_with("@plt")) {
        let (first, is_shared) = first_functions.entry(name).or_insert((name.as_ptr(), false));
        *is_shared |= *first != name.as_ptr();
    }
    first_functions.retain(|_, (_, is_shared)| *is_shared);
    let table = (!first_functions.is_empty()).then(|| holders.find_map(|elf| SymbolTable::full(elf).ok()?));
    let Some(table) = table.flatten() else { return Vec::new() };

    // Each file's symbol comes before those that are local to it. A fault was noted when the names were read.
    let (mut latest_file, mut files) = (None, HashMap::default());
    let (mut counts, mut room) = (HashMap::<String, u32>::default(), 0..MAX_FILES);
    let _ = table.for_each(|symbol| match (symbol.kind, symbol.binding) {
        // All are counted, so that a file's number does not depend on what was sampled.
        (STT_FILE, _) => {
            let name = room.next().and_then(|_| table.name(&symbol));
            latest_file = name.filter(|name| (1..=MAX_FILE_NAME).contains(&name.len())).map(|name| {
                let count = counts.entry(name.clone()).or_default();
                *count += 1;
                Arc::<str>::from(if *count == 1 { name } else { format!("{name}#{count}") })
            });
        }
        (STT_FUNC, STB_LOCAL) => {
            let inside = wanted.within(symbol.address..symbol.address.saturating_add(symbol.size));
            if let Some(Some(name)) = names[inside].first()
                && first_functions.contains_key(&**name)
            {
                files.entry(name.as_ptr()).or_insert_with(|| latest_file.clone());
            }
        }
        _ => {}
    });
    let file_of = |name: &Option<Arc<str>>| files.get(&name.as_ref()?.as_ptr())?.clone();
    names.iter().enumerate().filter_map(|(index, name)| Some((index, file_of(name)?))).collect()
}

struct Search<'a> {
    binary: &'a Binary,
    notes: &'a mut Notes,
    fault: Option<Unusable>,
}

impl Search<'_> {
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
        self.add_names(&mut names, elf, Source::Full, wanted);
        if let Some(Located { elf, .. }) = debug_file {
            self.add_names(&mut names, elf, Source::DebugFile(elf.contents.file().map(|file| file.stamp)), wanted);
        }
        self.add_names(&mut names, elf, Source::Dynamic, wanted);
        if names.contains(&None)
            && let Some(mini) = self.notes.mini.clone().or_else(|| self.note(mini_debug_info(elf))?.map(Arc::new))
        {
            self.add_names(&mut names, &mini, Source::Mini, wanted);
            self.notes.mini = (self.notes.is_familiar && mini.contents.size() <= MAX_KEPT_MINI).then_some(mini);
        }
        names
    }

    fn add_names(&mut self, names: &mut Names, elf: &Elf, source: Source, wanted: &Wanted) {
        let table = if source == Source::Dynamic { SymbolTable::dynamic(elf) } else { SymbolTable::full(elf) };
        let Some(table) = self.note(table).flatten() else { return };
        let missing = wanted.addresses().iter().zip(&*names).filter(|(_, name)| name.is_none());
        let missing = Wanted::new(missing.map(|(&address, _)| address));
        if missing.is_empty() {
            return;
        }
        let binary = self.binary;
        let notes = self.notes.tables.entry(source).or_default();
        if self.notes.is_familiar && notes.index.is_none() {
            // Whatever keeps the table from being read comes up again below.
            notes.index = table::index(elf, &table).ok();
        }
        let found = table::names(elf, &table, notes, &missing, &|address| function_at(binary, address));
        let found = self.note(found);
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
