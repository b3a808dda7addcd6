//! Remembers recent answers, within a bound, for callers that ask about much the same addresses again and again.

use std::time::{Duration, Instant};

use hashbrown::HashMap;

use super::{FileSymbols, Resolved, SourceFrame};
use crate::address::FileOffset;
use crate::binary::BinaryId;

const MAX_BYTES: usize = 24 << 20;
/// Then a file is looked at anew, so that debug files installed meanwhile are noticed and ended programs forgotten.
const LIFETIME: Duration = Duration::from_secs(900);

type Map<K, V> = HashMap<K, V, foldhash::fast::RandomState>;

#[derive(Default)]
pub struct Memory {
    files: Map<BinaryId, Answers>,
}

struct Answers {
    resolved: Map<FileOffset, Resolved>,
    has_lines: bool,
    advice: Option<String>,
    bytes: usize,
    since: Instant,
}

impl Memory {
    /// Answers for `offsets`, of which only the new ones go to `look_up`. What it fails on is not remembered.
    pub fn recall(
        &mut self,
        id: BinaryId,
        offsets: &[FileOffset],
        look_up: impl FnOnce(&[FileOffset]) -> Result<FileSymbols, FileSymbols>,
    ) -> FileSymbols {
        self.files.retain(|_, answers| answers.since.elapsed() < LIFETIME);
        let mut answers = self.files.remove(&id).unwrap_or_else(|| Answers {
            resolved: Map::default(),
            has_lines: false,
            advice: None,
            bytes: 1024,
            since: Instant::now(),
        });
        let new: Vec<_> = offsets.iter().copied().filter(|offset| !answers.resolved.contains_key(offset)).collect();
        let mut is_lasting = true;
        if !new.is_empty() {
            let found = look_up(&new).inspect_err(|_| is_lasting = false).unwrap_or_else(|makeshift| makeshift);
            answers.has_lines |= found.has_lines;
            answers.advice = found.advice.or(answers.advice);
            answers.bytes += found.resolved.iter().map(bytes).sum::<usize>();
            answers.resolved.extend(new.into_iter().zip(found.resolved));
        }
        let resolved = offsets.iter().map(|offset| answers.resolved.get(offset).cloned().unwrap_or_default()).collect();
        let symbols = FileSymbols { resolved, has_lines: answers.has_lines, advice: answers.advice.clone() };
        if is_lasting && answers.bytes <= MAX_BYTES {
            self.make_room(answers.bytes);
            self.files.insert(id, answers);
        }
        symbols
    }

    pub fn bytes(&self) -> usize {
        self.files.values().map(|answers| answers.bytes).sum()
    }

    fn make_room(&mut self, needed: usize) {
        while self.bytes() + needed > MAX_BYTES {
            let oldest = self.files.iter().min_by_key(|(_, answers)| answers.since).map(|(&id, _)| id);
            self.files.retain(|&id, _| Some(id) != oldest);
        }
    }
}

/// Each holder of a shared string is charged its share.
fn bytes(resolved: &Resolved) -> usize {
    let texts = resolved.frames.iter().flat_map(|frame| [&frame.name, &frame.system_name, &frame.file]);
    let text: usize = texts.map(|text| (text.len() + 32).div_ceil(std::sync::Arc::strong_count(text))).sum();
    2 * size_of::<(FileOffset, Resolved)>() + resolved.frames.len() * size_of::<SourceFrame>() + text
}

#[cfg(test)]
mod tests {
    use super::*;

    fn answer(offsets: &[FileOffset], name_length: usize) -> FileSymbols {
        let frame = |at: &FileOffset| SourceFrame {
            name: "f".repeat(name_length).into(),
            line: at.0 as u32,
            ..Default::default()
        };
        let resolved = offsets.iter().map(|at| Resolved { frames: vec![frame(at)], named: true }).collect();
        FileSymbols { resolved, ..FileSymbols::default() }
    }

    #[test]
    fn only_new_addresses_and_earlier_failures_are_looked_up() {
        let mut memory = Memory::default();
        let [one, two, three] = [1, 2, 3].map(FileOffset);
        memory.recall(BinaryId(0), &[three], |new| Err(answer(new, 1)));
        memory.recall(BinaryId(0), &[two], |new| Ok(answer(new, 1)));
        let symbols = memory.recall(BinaryId(0), &[one, two, three], |new| {
            assert_eq!(new, [one, three]);
            Ok(answer(new, 1))
        });
        assert_eq!(symbols.resolved.iter().map(|at| at.frames[0].line).collect::<Vec<_>>(), [1, 2, 3]);
    }

    #[test]
    fn memory_stays_bounded_as_programs_come_and_go() {
        let mut memory = Memory::default();
        for id in 0..40 {
            memory.recall(BinaryId(id), &[FileOffset(0)], |new| Ok(answer(new, 1 << 20)));
        }
        assert!((MAX_BYTES / 2..=MAX_BYTES).contains(&memory.bytes()));
    }
}
