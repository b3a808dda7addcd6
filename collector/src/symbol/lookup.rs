//! Answers one batch of addresses in one binary, from the best source that has each.

use std::sync::Arc;

use super::advice::Lacks;
use super::name_bytes::NameBytes;
use super::names::{self, Names};
use super::notes::Notes;
use super::wanted::Wanted;
use super::{FileSymbols, Resolved, SourceFrame, SymbolLevel, dwarf, go};
use crate::address::FileOffset;
use crate::binary::{Binary, DebugFinder, DebugSearch, Debuginfod, Located, SymbolTable, Unusable, watchdog};
use crate::event::BuildId;
use crate::memory_budget::FILE_NAMES;

pub struct Settings {
    pub search: Arc<DebugSearch>,
    pub debuginfod: Debuginfod,
    pub level: SymbolLevel,
}

/// When the file cannot be read, the error holds names made from offsets, and the reason.
pub fn resolve(
    binary: &Arc<Binary>,
    settings: &Arc<Settings>,
    offsets: &[FileOffset],
    notes: &mut Notes,
) -> Result<FileSymbols, FileSymbols> {
    let job = (binary.clone(), settings.clone(), offsets.to_vec(), std::mem::take(notes));
    let outcome = watchdog::watch(binary.file.elf.contents.device(), move || {
        let (binary, settings, offsets, mut notes) = job;
        let finder = DebugFinder::new(&binary.file, &settings.search);
        let lookup =
            Lookup { binary: &binary, settings: &settings, finder, notes: &mut notes, lacks: Lacks::default() };
        (lookup.run(&offsets), notes)
    });
    let outcome = outcome.and_then(|(symbols, updated)| {
        *notes = updated;
        symbols
    });
    let unnamed = |&offset| Resolved { frames: vec![frame(unnamed(binary, offset))], named: false };
    outcome.map_err(|reason| FileSymbols {
        resolved: offsets.iter().map(unnamed).collect(),
        has_lines: false,
        advice: Some(reason.to_string()),
    })
}

struct Lookup<'a> {
    binary: &'a Binary,
    settings: &'a Settings,
    finder: DebugFinder<'a>,
    notes: &'a mut Notes,
    lacks: Lacks,
}

impl Lookup<'_> {
    fn run(mut self, offsets: &[FileOffset]) -> Result<FileSymbols, Unusable> {
        let binary = self.binary;
        let links: Vec<_> = offsets.iter().map(|&offset| binary.link_address(offset)).collect();
        let in_go = go::resolve(
            binary,
            &links.iter().map(|link| link.unwrap_or_default()).collect::<Vec<_>>(),
            self.settings.level,
        );
        let native = links.iter().zip(&in_go).filter_map(|(link, go)| link.filter(|_| go.is_none()));
        let wanted = Wanted::new(native.map(|link| link.0));
        let (names, mut calls) = if wanted.is_empty() { Default::default() } else { self.read(&wanted)? };

        let demangler = &mut self.notes.demangler;
        let no_file = Arc::<str>::default();
        let mut resolved = Vec::with_capacity(offsets.len());
        let mut demangled = NameBytes::default();
        for ((&offset, link), go) in offsets.iter().zip(links).zip(in_go) {
            if let Some(frames) = go {
                resolved.push(Resolved { frames, named: true });
                continue;
            }
            let index = link.map(|link| wanted.first_from(link.0));
            let mut calls = index.and_then(|index| calls.get_mut(index)).map(std::mem::take).unwrap_or_default();
            // The symbol table's name wins, so that a function is called the same at every level.
            let mut function = calls.pop().unwrap_or_default();
            let name = index.and_then(|index| names[index].clone()).or(function.name);
            let named = name.is_some();
            function.name = name.or_else(|| Some(unnamed(binary, offset)));
            let frames = calls.into_iter().chain([function]).map(|call| {
                let system_name = call.name.unwrap_or_else(|| "[inlined]".into());
                let file = call.file.unwrap_or_else(|| no_file.clone());
                SourceFrame {
                    name: demangler.demangle(&system_name),
                    system_name,
                    file,
                    line: call.line,
                    start_line: 0,
                }
            });
            let answer = Resolved { frames: frames.collect(), named };
            demangled.add(&answer);
            if FILE_NAMES.is_exceeded_by(demangled.total) {
                return Err(Unusable::TooLarge);
            }
            resolved.push(answer);
        }
        let has_lines = resolved.iter().flat_map(|at| &at.frames).any(|frame| frame.line > 0);
        self.lacks.names = resolved.iter().any(|at| !at.named);
        self.lacks.ignored = self.finder.ignored;
        Ok(FileSymbols { resolved, has_lines, advice: self.lacks.advice(binary) })
    }

    fn read(&mut self, wanted: &Wanted) -> Result<(Names, Vec<Vec<dwarf::Frame>>), Unusable> {
        let binary = self.binary;
        let elf = &*binary.file.elf;
        let wants_lines = self.settings.level == SymbolLevel::Lines;
        let lacks_lines = wants_lines && !elf.has_dwarf();
        let is_stripped = !matches!(SymbolTable::full(elf), Ok(Some(_)));
        let mut debug_file = (is_stripped || lacks_lines).then(|| self.finder.separate()).flatten();
        let (mut names, mut fault) = names::find(binary, debug_file.as_ref(), wanted, self.notes);
        if debug_file.is_none() && (lacks_lines || is_stripped && names.contains(&None)) {
            debug_file = binary.build_id.as_ref().and_then(|id| self.fetch(id));
            match &debug_file {
                Some(file) => (names, fault) = names::find(binary, Some(file), wanted, self.notes),
                None => self.lacks.debug_file = true,
            }
        }
        self.lacks.fault = fault;
        let files = || [&binary.file].into_iter().chain(&debug_file);
        let holder = files().find(|file| wants_lines && file.elf.has_dwarf());
        let mut calls = holder.map(|holder| self.calls(holder, wanted)).unwrap_or_default();
        calls.resize(wanted.len(), Vec::new());
        for (index, file) in names::files_of_namesakes(files().map(|file| &*file.elf), wanted, &names) {
            if calls[index].is_empty() {
                calls[index].push(dwarf::Frame { file: Some(file), ..dwarf::Frame::default() });
            }
        }
        files().try_for_each(|file| file.elf.contents.check_unchanged())?;
        Ok((names, calls))
    }

    fn calls(&mut self, holder: &Located, wanted: &Wanted) -> Vec<Vec<dwarf::Frame>> {
        let supplement = holder.supplement_link().and_then(|(path, id)| {
            let found = self.finder.supplement(holder).or_else(|| self.fetch(&id));
            self.lacks.supplement = found.is_none().then_some(path);
            found
        });
        let answers = dwarf::resolve(&holder.elf, supplement.as_ref().map(|file| &*file.elf), &mut self.finder, wanted);
        let answers = answers.inspect_err(|&fault| self.lacks.fault = Some(fault)).unwrap_or_default();
        self.lacks.fault = self.lacks.fault.or(answers.fault);
        self.lacks.split_units = answers.lacks_split_units;
        answers.frames
    }

    fn fetch(&mut self, id: &BuildId) -> Option<Located> {
        self.settings.debuginfod.fetch(&mut self.finder, id)?.map_err(|failure| self.lacks.fetch = Some(failure)).ok()
    }
}

/// Named for the start of its function, so that its samples stay together, if unwind tables say where that is.
fn unnamed(binary: &Binary, offset: FileOffset) -> Arc<str> {
    let function = binary.link_address(offset).and_then(|address| binary.cfi.function_containing(address));
    let start = function.and_then(|function| binary.file.elf.file_offset(function.start)).unwrap_or(offset);
    format!("{}+{:#x}", binary.path().file_name().unwrap_or_default().display(), start.0).into()
}

fn frame(name: Arc<str>) -> SourceFrame {
    SourceFrame { name: name.clone(), system_name: name, ..SourceFrame::default() }
}
