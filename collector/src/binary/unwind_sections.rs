//! Gathers a binary's unwind tables from wherever they are kept.

use gimli::{BaseAddresses, EhFrameHdr, LittleEndian};

use super::cfi::{CfiSection, CfiSections};
use super::{DebugFinder, DebugSearch, Elf, Located, Unusable};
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
    let eh_frame_hdr = header.and_then(|header| table(elf, header.address, header.offset, header.size));
    let eh_frame = match elf.section(".eh_frame") {
        Some(section) => table(elf, section.address, section.offset, section.size),
        None => eh_frame_hdr.as_ref().and_then(|header| through_header(elf, header)),
    };
    Ok(CfiSections { eh_frame, eh_frame_hdr, debug_frame: debug_frame(file, search) })
}

fn table(elf: &Elf, address: u64, offset: u64, size: u64) -> Option<CfiSection> {
    let bytes = elf.contents.read(offset, size).ok()?;
    Some(CfiSection { address: LinkAddress(address), bytes })
}

/// Without section headers, only the start of `.eh_frame` is known, so it is taken to the end of its segment.
fn through_header(elf: &Elf, header: &CfiSection) -> Option<CfiSection> {
    let bases = BaseAddresses::default().set_eh_frame_hdr(header.address.0);
    let parsed = EhFrameHdr::new(&header.bytes, LittleEndian).parse(&bases, if elf.is_64 { 8 } else { 4 }).ok()?;
    let address = LinkAddress(parsed.eh_frame_ptr().direct().ok()?);
    Some(CfiSection { address, bytes: elf.loaded_from(address)?.read_up_to(0, MAX_TABLE).ok()? })
}

fn debug_frame(file: &Located, search: &DebugSearch) -> Option<bytes::Bytes> {
    let read = |elf: &Elf| elf.data(".debug_frame").ok()?.filter(|data| data.size() <= MAX_TABLE)?.read_all().ok();
    // Entries of 32-bit files have narrower addresses, and those files are not unwound.
    if !file.elf.is_64 {
        return None;
    }
    if file.elf.has_dwarf() {
        return read(&file.elf);
    }
    read(&file.elf).or_else(|| read(&DebugFinder::new(file, search).separate()?.elf))
}
