//! Gathers a binary's unwind tables from wherever they are kept.

use gimli::{BaseAddresses, EhFrameHdr, LittleEndian};

use super::allowance::Allowance;
use super::cfi::{CfiSection, CfiSections};
use super::{Contents, DebugFinder, DebugSearch, Elf, Located, SectionData, Unusable};
use crate::address::LinkAddress;

/// Over ten times that of the largest browsers and compilers.
const MAX_TABLE: u64 = 256 << 20;

/// A table that cannot be read is left out, as the others and the symbols may still serve.
pub fn read(file: &Located, search: &DebugSearch) -> Result<CfiSections, Unusable> {
    let elf = &*file.elf;
    let header = elf.segment(object::elf::PT_GNU_EH_FRAME);
    if header.map(|header| header.size).max(elf.section(".eh_frame").map(|section| section.size)) > Some(MAX_TABLE) {
        return Err(Unusable::TooLarge);
    }
    // Room is found for each table before it is read. The binary that keeps the tables then takes that room over.
    let allowance = &mut Allowance::take(elf.author, 0)?;
    let header = header.and_then(|header| stored(elf, header.address, header.offset, header.size));
    let eh_frame_hdr = load(header, allowance)?;
    let frames = match elf.section(".eh_frame") {
        Some(section) => stored(elf, section.address, section.offset, section.size),
        None => eh_frame_hdr.as_ref().and_then(|header| through_header(elf, header)),
    };
    let eh_frame = load(frames, allowance)?;
    let debug_frame = debug_frame(file, search);
    allowance.grow(debug_frame.as_ref().map_or(0, SectionData::size))?;
    Ok(CfiSections { eh_frame, eh_frame_hdr, debug_frame: debug_frame.and_then(|data| data.read_all().ok()) })
}

/// A table that is still on disk, and its address.
type Stored = (LinkAddress, Contents);

fn stored(elf: &Elf, address: u64, offset: u64, size: u64) -> Option<Stored> {
    Some((LinkAddress(address), elf.contents.range(offset, size).ok()?))
}

fn load(table: Option<Stored>, allowance: &mut Allowance) -> Result<Option<CfiSection>, Unusable> {
    let Some((address, contents)) = table else { return Ok(None) };
    let size = contents.size().min(MAX_TABLE);
    allowance.grow(size)?;
    Ok(contents.read(0, size).ok().map(|bytes| CfiSection { address, bytes }))
}

/// Without section headers, only the start of `.eh_frame` is known, so it is taken to the end of its segment.
fn through_header(elf: &Elf, header: &CfiSection) -> Option<Stored> {
    let bases = BaseAddresses::default().set_eh_frame_hdr(header.address.0);
    let parsed = EhFrameHdr::new(&header.bytes, LittleEndian).parse(&bases, if elf.is_64 { 8 } else { 4 }).ok()?;
    let address = LinkAddress(parsed.eh_frame_ptr().direct().ok()?);
    Some((address, elf.loaded_from(address)?))
}

fn debug_frame(file: &Located, search: &DebugSearch) -> Option<SectionData> {
    let find = |elf: &Elf| elf.data(".debug_frame").ok()?.filter(|data| data.size() <= MAX_TABLE);
    // Entries of 32-bit files have narrower addresses, and those files are not unwound.
    if !file.elf.is_64 {
        return None;
    }
    if file.elf.has_dwarf() {
        return find(&file.elf);
    }
    find(&file.elf).or_else(|| find(&DebugFinder::new(file, search).separate()?.elf))
}
