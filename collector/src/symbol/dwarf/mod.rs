//! Lines and inlined calls from DWARF, at a cost that follows the addresses asked for and not the size of the data.
//!
//! Only the units that cover a wanted address are read, each once, and nothing of them is kept. Indexing every unit
//! first, as general libraries do, would cost more than the rest of a short profile.

mod bodies;
mod calls;
mod coverage;
mod file;
pub mod inlined;
mod lines;
mod reader;
mod split;

use std::cell::OnceCell;
use std::rc::Rc;
use std::sync::Arc;

use hashbrown::{HashMap, HashSet};

use self::calls::Calls;
use self::coverage::Claims;
use self::file::{DwarfFile, Unit, UnitIndex, Units};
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
    let mut batch = Batch::new(elf, supplement, &budget)?;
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
            outcome = outcome.and(batch.read(pairs[0].0, finder, |unit| answers.add(unit, &local, wanted)));
        }
        if FILE_NAMES.is_exceeded_by(answers.bytes) {
            return Err(Unusable::TooLarge);
        }
        batch.trim();
    }
    answers.fault = batch.fault(outcome);
    Ok(answers)
}

struct Batch<'b> {
    main: DwarfFile<'b>,
    supplement: Option<DwarfFile<'b>>,
    /// Looked for when the first skeleton is met.
    package: OnceCell<Option<DwarfFile<'b>>>,
    budget: &'b Budget,
}

/// A unit of the main file, with all that it refers to.
#[derive(Clone, Copy)]
struct OpenUnit<'u, 'a> {
    units: &'u Units<'a>,
    /// It has the line program.
    unit: &'u Unit<'a>,
    owners: &'u Units<'a>,
    /// It has the entries: the same unit, or the split one that a skeleton stands for.
    owner: &'u Rc<Unit<'a>>,
    supplement: Option<&'u Units<'a>>,
    lacks_split_unit: bool,
}

impl<'b> Batch<'b> {
    fn new(elf: &Elf, supplement: Option<&Elf>, budget: &'b Budget) -> Result<Self, Unusable> {
        Ok(Self {
            main: DwarfFile::new(elf, budget)?,
            supplement: supplement.map(|elf| DwarfFile::new(elf, budget)).transpose()?,
            package: OnceCell::new(),
            budget,
        })
    }

    fn trim(&mut self) {
        if self.budget.loaded() > MAX_IDLE_PAGES {
            let others = self.supplement.iter_mut().chain(self.package.get_mut().into_iter().flatten());
            others.chain([&mut self.main]).for_each(DwarfFile::forget_pages);
        }
    }

    /// The first thing that could not be read.
    fn fault(&self, outcome: gimli::Result<()>) -> Option<Unusable> {
        let malformed = outcome.inspect_err(|error| log::debug!("DWARF: {error}")).err();
        self.budget.fault.get().or(malformed.map(|_| Unusable::Malformed("its DWARF is malformed")))
    }

    fn read(
        &self,
        start: usize,
        finder: &mut DebugFinder<'_>,
        visit: impl FnOnce(OpenUnit<'_, '_>) -> gimli::Result<()>,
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
        let lacks_split_unit = unit.inner.dwo_id.is_some() && rest.is_none();
        let (owner, owners): (_, &Units<'_>) = rest.as_ref().map_or((&unit, &units), |(unit, units)| (unit, units));
        visit(OpenUnit { units: &units, unit: &unit, owners, owner, supplement: supplement.as_ref(), lacks_split_unit })
    }
}

impl Answers {
    /// `local` are those of the wanted addresses that the unit covers.
    fn add(&mut self, open: OpenUnit<'_, '_>, local: &Wanted, wanted: &Wanted) -> gimli::Result<()> {
        self.lacks_split_units |= open.lacks_split_unit;
        let calls = Calls::find(open.owners, open.owner, local)?;
        let mut lines = Lines::new(open.units, open.unit)?;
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
                let name = names
                    .entry(scope.entry)
                    .or_insert_with(|| calls::name(open, scope.entry).map(|name| self.share(name)));
                add(name.clone()?, next, self);
                next = (scope.call_file, scope.call_line);
            }
            if calls.around(index).next().is_none() && position.is_some() {
                add(None, next, self);
            }
            if FILE_NAMES.is_exceeded_by(self.bytes) {
                break;
            }
            if !frames.is_empty() {
                self.frames[wanted.first_from(address)] = frames;
            }
        }
        Ok(())
    }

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
