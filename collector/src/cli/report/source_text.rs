//! The text of lines of source. Their paths come from the profiled program, which must not get a secret shown that way.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;

use foldhash::HashMap;

const ENDINGS: &str = "c h cc cpp cxx c++ hh hpp hxx inc inl ipp tcc cu m mm rs go zig swift d nim f f90 s asm \
                       py pyx js mjs cjs ts java kt scala rb";
/// All that is read for one report.
const MAX_BYTES: u64 = 64 << 20;
const MAX_CHARACTERS: usize = 100;

#[derive(Default)]
pub struct SourceText {
    /// Each file's text, and where its lines start.
    files: HashMap<String, (String, Vec<u32>)>,
    bytes: u64,
}

impl SourceText {
    /// Counted from 1.
    pub fn line(&mut self, path: &str, line: u32) -> Option<String> {
        let (text, starts) = self.files.entry(path.into()).or_insert_with(|| {
            let text = read(path, MAX_BYTES.saturating_sub(self.bytes)).unwrap_or_default();
            self.bytes += text.len() as u64;
            let starts = [0].into_iter().chain(text.match_indices('\n').map(|(end, _)| end as u32 + 1)).collect();
            (text, starts)
        });
        let start = *starts.get(line.checked_sub(1)? as usize)?;
        let text = text[start as usize..].lines().next()?.trim_start_matches('\u{feff}').trim();
        let mut shown: String = text.chars().take(MAX_CHARACTERS).collect();
        if shown.len() < text.len() {
            shown.push('…');
        }
        Some(shown.replace('\t', " ")).filter(|shown| !shown.is_empty())
    }
}

/// Only a regular file whose true name is that of source code.
fn read(path: &str, most: u64) -> Option<String> {
    let real = fs::canonicalize(path).ok()?;
    let ending = real.extension()?;
    let size = fs::metadata(&real).ok().filter(fs::Metadata::is_file)?.len();
    if size > most || !ENDINGS.split(' ').any(|known| ending.eq_ignore_ascii_case(known)) {
        return None;
    }
    let file = File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(real).ok()?;
    let mut bytes = Vec::new();
    file.take(size).read_to_end(&mut bytes).ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}
