//! The table of functions that every Go program carries, stripped or not (`pclntab`), from Go 1.18 on.

mod function;
mod module;
#[cfg(test)]
mod tests;
mod version;

use bytes::Bytes;

pub use function::{GoCall, GoFunction};
pub use version::warn_of_unknown_version;

use super::Unusable;
use super::allowance::Allowance;
use super::{Contents, Elf};
use crate::address::LinkAddress;
use crate::memory_budget::TABLES;
use module::Module;

const MAGIC_1_18: u32 = 0xffff_fff0;
const MAGIC_1_20: u32 = 0xffff_fff1;
const MAX_NAME: usize = 16 << 10;
/// Several times that of the largest programs.
const MAX_TABLE: u64 = 512 << 20;

pub struct GoTable {
    since_1_20: bool,
    /// The unit of distances in code.
    quantum: u32,
    text: u64,
    names: Bytes,
    /// For each compilation unit, offsets into `files`.
    units: Bytes,
    files: Bytes,
    /// Runs of values that vary along a function's code.
    values: Bytes,
    /// The sorted entries of the functions with the offsets of their records, then the end of the code.
    index: Bytes,
    records: Bytes,
    /// Holds the inline trees. It stays on disk, as only symbols need it.
    function_data: Option<Contents>,
}

impl GoTable {
    /// `None` unless this is a 64-bit Go program whose table is sound and not too large. The error is that other
    /// files have taken its room for now.
    pub fn load(elf: &Elf) -> Option<Result<Self, Unusable>> {
        let module = elf.is_64.then(|| Module::find(elf))??;
        let place = module.table();
        let table = elf.loaded_from(LinkAddress(place.start))?;
        let (since_1_20, quantum) = match *table.read(0, 8).ok()? {
            [a, b, c, d, 0, 0, quantum @ (1 | 4), 8] => match u32::from_le_bytes([a, b, c, d]) {
                MAGIC_1_18 => (false, quantum.into()),
                MAGIC_1_20 => (true, quantum.into()),
                _ => return None,
            },
            _ => return None,
        };
        let size =
            place.end.checked_sub(place.start).filter(|&size| size <= MAX_TABLE.min(TABLES.most() as u64 / 3))?;
        // The binary that keeps the table takes this room over.
        let _allowance = match Allowance::take(elf.author, size as usize) {
            Ok(allowance) => allowance,
            Err(no_room) => return Some(Err(no_room)),
        };
        let table = table.read(0, size).ok()?;
        let header = |field: usize| Some(usize::from_le_bytes(*table.get(field * 8..)?.first_chunk()?));
        let part = |start: usize, end: usize| Some(table.slice_ref(table.get(start..end)?));
        let records = header(8)?;
        let index_size = header(1)?.checked_mul(8)?.checked_add(4)?;
        let loaded = Self {
            since_1_20,
            quantum,
            text: module.text(),
            names: part(header(4)?, header(5)?)?,
            units: part(header(5)?, header(6)?)?,
            files: part(header(6)?, header(7)?)?,
            values: part(header(7)?, records)?,
            index: part(records, records.checked_add(index_size)?)?,
            records: part(records, table.len())?,
            function_data: module.function_data().and_then(|address| elf.loaded_from(LinkAddress(address))),
        };
        // These differ if the linker split the code into sections with gaps, and then entries would be misplaced.
        let code_size = u32_at(&loaded.index, index_size - 4)?;
        (loaded.text.checked_add(code_size.into())? == module.code().end).then_some(Ok(loaded))
    }

    /// The function that holds an address, unless it is foreign code that Go's linker only listed.
    pub fn function_at(&self, address: LinkAddress) -> Option<GoFunction<'_>> {
        let offset = u32::try_from(address.0.checked_sub(self.text)?).ok()?;
        let entries = self.index.as_chunks::<8>().0;
        let after = entries.partition_point(|entry| u32_at(entry, 0) <= Some(offset));
        let found = &entries[after.checked_sub(1)?];
        if offset >= u32_at(&self.index, after * 8)? {
            return None;
        }
        let record = self.records.get(u32_at(found, 4)? as usize..)?;
        GoFunction::new(self, record, offset.checked_sub(u32_at(found, 0)?)?)
    }

    pub fn bytes_in_memory(&self) -> usize {
        [&self.names, &self.units, &self.files, &self.values, &self.records].map(Bytes::len).iter().sum()
    }
}

fn u32_at(bytes: &[u8], offset: usize) -> Option<u32> {
    Some(u32::from_le_bytes(*bytes.get(offset..)?.first_chunk()?))
}

/// The string that starts at `offset`. One that is too long is cut.
fn string_at(strings: &[u8], offset: u32) -> Option<&[u8]> {
    let (before, rest) = strings.split_at_checked(offset as usize)?;
    let rest = &rest[..rest.len().min(MAX_NAME)];
    let string = &rest[..memchr::memchr(0, rest).unwrap_or(rest.len())];
    before.last().is_none_or(|&byte| byte == 0).then_some(string)
}
