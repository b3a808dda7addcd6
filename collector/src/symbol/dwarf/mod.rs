//! Lines and inlined calls from DWARF, at a cost that follows the addresses asked for and not the size of the data.
//!
//! Only the units that cover a wanted address are read, each once, and nothing of them is kept. Indexing every unit
//! first, as general libraries do, would cost more than the rest of a short profile.

mod calls;
mod coverage;
mod file;
mod lines;
mod reader;
mod split;

use std::cell::OnceCell;
use std::rc::Rc;
use std::sync::Arc;

use hashbrown::{HashMap, HashSet};

use self::calls::Calls;
use self::coverage::Claims;
use self::file::{DwarfFile, UnitIndex, Units};
use self::lines::Lines;
use self::reader::Budget;
use super::wanted::Wanted;
use crate::binary::{DebugFinder, Elf, Unusable};
use crate::memory_budget::FILE_NAMES;

/// Between units, pages are dropped once they take more than this.
const MAX_IDLE_PAGES: usize = 2 << 20;

#[derive(Clone, Debug, Default)]
pub struct Frame {
    /// Mangled.
    pub name: Option<Arc<str>>,
    pub file: Option<Arc<str>>,
    pub line: u32,
}

#[derive(Default)]
pub struct Answers {
    /// For each wanted address, the innermost inlined call first.
    pub frames: Vec<Vec<Frame>>,
    /// The first thing that could not be read. The other units are still used.
    pub fault: Option<Unusable>,
    pub lacks_split_units: bool,
    texts: HashSet<Arc<str>, foldhash::fast::RandomState>,
    bytes: usize,
}

pub fn resolve(
    elf: &Elf,
    supplement: Option<&Elf>,
    finder: &mut DebugFinder<'_>,
    wanted: &Wanted,
) -> Result<Answers, Unusable> {
    let budget = Budget::new();
    let mut batch = Batch {
        main: DwarfFile::new(elf, &budget)?,
        supplement: supplement.map(|elf| DwarfFile::new(elf, &budget)).transpose()?,
        package: OnceCell::new(),
        budget: &budget,
        wanted,
    };
    let mut answers = Answers { frames: vec![Vec::new(); wanted.len()], ..Answers::default() };
    let mut claims = Claims::new(wanted);
    let mut outcome = claims.gather(&mut batch.main, &budget);
    // In the order of the file, so that compressed sections are unpacked once.
    claims.pairs.sort_unstable();
    for pairs in claims.pairs.chunk_by(|a, b| a.0 == b.0) {
        let is_open =
            |&&(_, index): &&(usize, usize)| answers.frames[index].last().is_none_or(|frame| frame.name.is_none());
        let local = Wanted::new(pairs.iter().filter(is_open).map(|&(_, index)| wanted.addresses()[index]));
        if !local.is_empty() {
            outcome = outcome.and(batch.read_unit(pairs[0].0, &local, finder, &mut answers));
        }
        if FILE_NAMES.is_exceeded_by(answers.bytes) {
            return Err(Unusable::TooLarge);
        }
        if budget.loaded() > MAX_IDLE_PAGES {
            let others = batch.supplement.iter_mut().chain(batch.package.get_mut().into_iter().flatten());
            others.chain([&mut batch.main]).for_each(DwarfFile::forget_pages);
        }
    }
    let malformed = outcome.inspect_err(|error| log::debug!("DWARF: {error}")).err();
    answers.fault = budget.fault.get().or(malformed.map(|_| Unusable::Malformed("its DWARF is malformed")));
    Ok(answers)
}

struct Batch<'b> {
    main: DwarfFile<'b>,
    supplement: Option<DwarfFile<'b>>,
    /// Looked for when the first skeleton is met.
    package: OnceCell<Option<DwarfFile<'b>>>,
    budget: &'b Budget,
    wanted: &'b Wanted,
}

impl Batch<'_> {
    fn read_unit(
        &self,
        start: usize,
        local: &Wanted,
        finder: &mut DebugFinder<'_>,
        answers: &mut Answers,
    ) -> gimli::Result<()> {
        let (split_file, split_index);
        let mut units = self.main.units()?;
        let supplement = self.supplement.as_ref().map(DwarfFile::units).transpose()?;
        if let Some(file) = &self.supplement {
            units.dwarf.set_sup(file.units()?.dwarf);
        }
        let unit = Rc::new(units.open(start)?);

        let mut rest = None;
        if let Some(id) = unit.inner.dwo_id {
            let package = self.package.get_or_init(|| DwarfFile::new(&finder.package()?.elf, self.budget).ok());
            split_index = UnitIndex::default();
            rest = package.as_ref().and_then(|package| split::in_package(package, id, &units, &split_index).ok()?);
            if rest.is_none() {
                split_file = split::find_file(finder, &units, &unit, self.budget);
                rest = split_file.as_ref().and_then(|file| split::in_file(file, &units.dwarf).ok());
            }
        }
        let rest = rest.and_then(|rest| Some((Rc::new(split::unit(&rest, &unit)?), rest)));
        answers.lacks_split_units |= unit.inner.dwo_id.is_some() && rest.is_none();
        let (owner, owners): (_, &Units<'_>) = rest.as_ref().map_or((&unit, &units), |(unit, units)| (unit, units));

        let calls = Calls::find(owners, owner, local)?;
        let mut lines = Lines::new(&units, &unit)?;
        let positions = lines.positions(local)?;
        let mut names = HashMap::<_, _, foldhash::fast::RandomState>::default();
        for (index, (&address, position)) in local.addresses().iter().zip(positions).enumerate() {
            let mut frames = Vec::new();
            let mut add = |name, (file, line): lines::Position, answers: &mut Answers| {
                answers.bytes += size_of::<Frame>();
                frames.push(Frame { name, file: answers.share(file.and_then(|file| lines.path(file))), line });
            };
            // Each scope is at the line where it calls the one before.
            let mut next = position.unwrap_or_default();
            for scope in calls.around(index) {
                let name = names.entry(scope.entry).or_insert_with(|| {
                    calls::name(owners, supplement.as_ref(), owner, scope.entry).map(|name| answers.share(name))
                });
                add(name.clone()?, next, answers);
                next = (scope.call_file, scope.call_line);
            }
            if calls.around(index).next().is_none() && position.is_some() {
                add(None, next, answers);
            }
            if FILE_NAMES.is_exceeded_by(answers.bytes) {
                break;
            }
            if !frames.is_empty() {
                answers.frames[self.wanted.first_from(address)] = frames;
            }
        }
        Ok(())
    }
}

impl Answers {
    /// Many units name the same headers and inlined functions.
    fn share(&mut self, text: Option<Arc<str>>) -> Option<Arc<str>> {
        let text = text?;
        let shared = self.texts.get_or_insert_with(&text, |text| {
            self.bytes += text.len();
            text.clone()
        });
        Some(shared.clone())
    }
}
