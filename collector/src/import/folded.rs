//! Folded stacks: `outer;inner COUNT` on each line.

use std::io::{BufRead, Read};
use std::sync::Arc;

use foldhash::HashMap;
use smallvec::smallvec;

use super::{ImportError, MAX_DEPTH, MAX_ENTRY_BYTES, TOO_DEEP, check_size, is_truncation_mark};
use crate::profile::{FrameKind, Function, Line, Location, LocationId, Profile, Sample, StackId, ValueType};

/// How much of a bad line is quoted.
const QUOTED: usize = 60;

#[derive(Default)]
struct Reader {
    profile: Profile,
    locations: HashMap<Box<str>, LocationId>,
    samples: HashMap<StackId, usize>,
    text_bytes: usize,
    /// The stack of the line before. Files are sorted as a rule, so the next one begins with most of it.
    previous: (String, StackId),
}

pub fn read(mut input: impl BufRead) -> Result<Profile, ImportError> {
    let mut reader = Reader::default();
    let (mut bytes, mut number, mut total) = (Vec::new(), 0, 0);
    while input.by_ref().take(MAX_ENTRY_BYTES).read_until(b'\n', &mut bytes)? > 0 {
        if bytes.len() as u64 == MAX_ENTRY_BYTES {
            return Err(ImportError::TooLarge("64 MiB in a line"));
        }
        total += bytes.len() as u64;
        let text = String::from_utf8_lossy(&bytes);
        for line in text.trim_end().split('\r') {
            number += 1;
            // Files that were joined each bring their own byte-order mark.
            reader.line(line.trim_start_matches('\u{feff}'), number)?;
        }
        let Profile { stacks, samples, locations, .. } = &reader.profile;
        check_size(stacks.len() + samples.len() + locations.len(), 2 * locations.len(), reader.text_bytes, total)?;
        bytes.clear();
    }
    if reader.profile.samples.is_empty() {
        return Err(ImportError::NoStacks);
    }
    let samples = ValueType { name: "samples".into(), unit: "count".into() };
    Ok(Profile {
        sample_types: vec![samples.clone()],
        period_type: samples,
        period: 1,
        label_sets: vec![Vec::new()],
        ..reader.profile
    })
}

fn split(frames: &str) -> impl Iterator<Item = &str> {
    frames.split(';').map(str::trim).filter(|frame| !frame.is_empty())
}

impl Reader {
    fn line(&mut self, line: &str, number: u64) -> Result<(), ImportError> {
        let (padded, line) = (line.trim_end(), line.trim());
        if line.is_empty() || line == "#" || line.starts_with("# ") {
            return Ok(());
        }
        // A stack without frames leaves only the space before its count.
        let parts = padded.rsplit_once([' ', '\t']).and_then(|(frames, count)| Some((frames, count.parse().ok()?)));
        let Some((frames, count)) = parts else {
            if self.profile.samples.is_empty() && !line.contains(';') {
                return Err(ImportError::Unknown);
            }
            let start = line.char_indices().nth_back(QUOTED).map_or(0, |(index, _)| index);
            return Err(ImportError::Line { number, text: line[start..].into() });
        };
        if memchr::memchr_iter(b';', frames.as_bytes()).count() >= MAX_DEPTH {
            return Err(TOO_DEEP);
        }
        let stack = self.stack(frames);
        let samples = &mut self.profile.samples;
        let index = *self.samples.entry(stack).or_insert_with(|| {
            samples.push(Sample { stack, labels: 0, values: smallvec![0] });
            samples.len() - 1
        });
        samples[index].values[0] = samples[index].values[0].saturating_add(count);
        Ok(())
    }

    fn stack(&mut self, frames: &str) -> StackId {
        let (previous, mut stack) = (&mut self.previous.0, self.previous.1);
        let same = frames.bytes().zip(previous.bytes()).take_while(|(new, old)| new == old).count();
        let shared = memchr::memrchr(b';', &frames.as_bytes()[..same]).map_or(0, |last| last + 1);
        for _ in split(&previous[shared..]) {
            stack = self.profile.stacks.pop(stack).map_or(stack, |(caller, _)| caller);
        }
        previous.replace_range(shared.., &frames[shared..]);
        for frame in split(&frames[shared..]) {
            let location = self.location(frame);
            stack = self.profile.stacks.push(stack, location);
        }
        self.previous.1 = stack;
        stack
    }

    fn location(&mut self, frame: &str) -> LocationId {
        if let Some(&known) = self.locations.get(frame) {
            return known;
        }
        let (name, kind): (Arc<str>, _) = match frame.strip_suffix("_[k]").filter(|name| !name.is_empty()) {
            Some(name) => (name.into(), FrameKind::Kernel),
            None if is_truncation_mark(frame) => (frame.into(), FrameKind::Truncated),
            None => (frame.into(), FrameKind::Native),
        };
        let id = self.profile.locations.len() as LocationId;
        self.profile.functions.push(Function { name: name.clone(), system_name: name, ..Function::default() });
        let lines = smallvec![Line { function: id, line: 0 }];
        self.profile.locations.push(Location { kind, mapping: None, address: 0, lines });
        self.locations.insert(frame.into(), id);
        self.text_bytes += frame.len();
        id
    }
}
