//! Knows a file again on another machine, without loading it.

use object::elf::PF_X;

use super::{Contents, Elf, Unusable};
use crate::event::BuildId;

/// How much code a fingerprint covers.
const FINGERPRINTED: u64 = 1 << 20;
/// The ELF header may be mapped with the code, and `strip` changes it.
const ELF_HEADER: u64 = 64;

pub struct Identity {
    pub build_id: Option<BuildId>,
    /// Only for a file that has no build id.
    pub fingerprint: Option<u64>,
    pub contents: Contents,
}

impl Identity {
    pub fn of(contents: Contents) -> Result<Self, Unusable> {
        let elf = Elf::parse(contents)?;
        let fingerprint = elf.build_id.is_none().then(|| fingerprint(&elf)).transpose()?;
        elf.contents.check_unchanged()?;
        Ok(Self { build_id: elf.build_id, fingerprint, contents: elf.contents })
    }
}

/// The size of the first executable segment, above a checksum of its start. Captures store it, so it never changes.
pub fn fingerprint(elf: &Elf) -> Result<u64, Unusable> {
    let Some(code) = elf.loads().find(|segment| segment.flags & PF_X != 0) else { return Ok(0) };
    let (start, end) = (code.offset.max(ELF_HEADER), code.offset.saturating_add(code.size.min(FINGERPRINTED)));
    Ok(code.size << 32 | u64::from(crc32fast::hash(&elf.contents.read(start, end.saturating_sub(start))?)))
}

/// Older perf records give every build id as 20 bytes, cut or padded with zeros.
pub fn same_build(recorded: &BuildId, found: &BuildId) -> bool {
    let fitted = || found.0.iter().copied().chain(std::iter::repeat(0)).take(20);
    recorded == found || recorded.0.iter().copied().eq(fitted())
}
