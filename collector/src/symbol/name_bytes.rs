//! Adds up the memory that the names in some answers take.

use foldhash::HashSet;

use super::Resolved;

#[derive(Default)]
pub struct NameBytes {
    pub total: usize,
    /// The addresses of the strings so far, which many answers share.
    seen: HashSet<usize>,
}

impl NameBytes {
    pub fn add(&mut self, answer: &Resolved) {
        for text in answer.frames.iter().flat_map(|frame| [&frame.name, &frame.system_name, &frame.file]) {
            if self.seen.insert(text.as_ptr().addr()) {
                self.total += text.len();
            }
        }
    }
}
