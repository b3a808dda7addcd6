//! A section's bytes, read only as far as they are asked for, whether or not they are compressed.

use std::io::Read;

use bytes::Bytes;

use super::Unusable;
use super::contents::{Contents, MAX_SECTION};

#[derive(Clone, Copy, Debug)]
pub enum Compression {
    Zlib,
    Zstd,
}

pub struct SectionData {
    size: u64,
    source: Source,
}

enum Source {
    Plain(Contents),
    Compressed { decoder: Box<dyn Read + Send>, unpacked: Vec<u8> },
}

impl From<Contents> for SectionData {
    fn from(contents: Contents) -> Self {
        Self { size: contents.size(), source: Source::Plain(contents) }
    }
}

impl SectionData {
    pub fn compressed(stream: Contents, compression: Compression, size: u64) -> Result<Self, Unusable> {
        // Deflate cannot do better than 1,032 to 1, and real debug data is nearer 4.
        if size > MAX_SECTION || size / 1032 > stream.size() {
            return Err(Unusable::TooLarge);
        }
        let stream = stream.stream();
        let decoder: Box<dyn Read + Send> = match compression {
            Compression::Zlib => Box::new(flate2::bufread::ZlibDecoder::new(stream)),
            Compression::Zstd => Box::new(ruzstd::decoding::StreamingDecoder::new(stream).map_err(|_| CORRUPT)?),
        };
        Ok(Self { size, source: Source::Compressed { decoder, unpacked: Vec::new() } })
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn read(&mut self, offset: u64, size: u64) -> Result<Bytes, Unusable> {
        let end = offset.checked_add(size).filter(|&end| end <= self.size).ok_or(Unusable::Truncated)?;
        match &mut self.source {
            Source::Plain(contents) => contents.read(offset, size),
            Source::Compressed { decoder, unpacked } => {
                let missing = end.saturating_sub(unpacked.len() as u64);
                decoder.take(missing).read_to_end(unpacked).map_err(|_| CORRUPT)?;
                unpacked.get(offset as usize..end as usize).map(Bytes::copy_from_slice).ok_or(CORRUPT)
            }
        }
    }

    pub fn read_all(mut self) -> Result<Bytes, Unusable> {
        self.read(0, self.size)
    }
}

const CORRUPT: Unusable = Unusable::Malformed("a compressed section is corrupt");
