//! A file or a pipe whose first bytes can be looked at before it is read. Gzip is undone on the way.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Chain, Cursor, Read, Seek};
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::SystemTime;

use flate2::read::MultiGzDecoder;

const HEAD: u64 = 512;
/// The most that is copied to a temporary file for a reader that must seek.
const MAX_SPOOLED: u64 = 64 << 30;

pub struct Input {
    stream: Chain<Cursor<Vec<u8>>, BufReader<Box<dyn Read + Send>>>,
    /// The same bytes, when they are all of a regular file.
    seekable: Option<File>,
    /// The user who owns the file or the pipe.
    pub owner: Option<u32>,
    /// When the file was begun and when it was last written. Unknown for a pipe.
    pub written: Option<Range<SystemTime>>,
}

impl Input {
    /// `-` is standard input.
    pub fn open(path: &Path) -> io::Result<Self> {
        let is_stdin = path == Path::new("-");
        let mut file = if is_stdin { io::stdin().as_fd().try_clone_to_owned()?.into() } else { File::open(path)? };
        let metadata = file.metadata()?;
        let is_whole_file = metadata.is_file() && file.stream_position()? == 0;
        let seekable = is_whole_file.then(|| file.try_clone()).transpose()?;
        let input = Self { seekable, ..Self::new(file)? };
        let input =
            if input.head().starts_with(&[0x1f, 0x8b]) { Self::new(MultiGzDecoder::new(input))? } else { input };
        let modified = metadata.modified().ok().filter(|_| metadata.is_file());
        let written = modified.map(|modified| metadata.created().unwrap_or(modified).min(modified)..modified);
        Ok(Self { owner: Some(metadata.uid()), written, ..input })
    }

    pub fn new(mut reader: impl Read + Send + 'static) -> io::Result<Self> {
        let mut head = Vec::new();
        reader.by_ref().take(HEAD).read_to_end(&mut head)?;
        let rest = BufReader::with_capacity(128 << 10, Box::new(reader) as Box<dyn Read + Send>);
        Ok(Self { stream: Cursor::new(head).chain(rest), seekable: None, owner: None, written: None })
    }

    /// The first 512 bytes, or all if there are fewer.
    pub fn head(&self) -> &[u8] {
        self.stream.get_ref().0.get_ref()
    }

    /// An unread input as a file at its start. A pipe is first copied to a temporary file.
    pub fn into_file(mut self) -> io::Result<File> {
        let mut file = match self.seekable.take() {
            Some(file) => file,
            None => {
                let mut copy = tempfile::tempfile()?;
                if io::copy(&mut self.take(MAX_SPOOLED), &mut copy)? == MAX_SPOOLED {
                    return Err(io::ErrorKind::FileTooLarge.into());
                }
                copy
            }
        };
        file.rewind()?;
        Ok(file)
    }
}

impl Read for Input {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.stream.read(buffer)
    }
}

impl BufRead for Input {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        self.stream.fill_buf()
    }

    fn consume(&mut self, count: usize) {
        self.stream.consume(count);
    }
}
