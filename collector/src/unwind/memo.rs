//! A cache of fixed size, for what has been worked out about addresses.

/// Each key has two places, and the one used longer ago gives way.
pub struct Memo<T> {
    pairs: Box<[[Option<Entry<T>>; 2]]>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Key {
    /// What the address is within: an address space's epoch or a binary's id, neither of which is ever reused.
    pub scope: u64,
    pub address: u64,
}

#[derive(Clone, Copy)]
struct Entry<T> {
    key: Key,
    value: T,
}

impl<T: Copy> Memo<T> {
    /// `entries` is a power of two.
    pub fn new(entries: usize) -> Self {
        Self { pairs: vec![[None; 2]; entries / 2].into() }
    }

    #[inline]
    pub fn get(&mut self, key: Key) -> Option<T> {
        let pair = self.pair(key);
        match *pair {
            [Some(entry), _] if entry.key == key => Some(entry.value),
            [_, Some(entry)] if entry.key == key => {
                pair.swap(0, 1);
                Some(entry.value)
            }
            _ => None,
        }
    }

    pub fn insert(&mut self, key: Key, value: T) {
        let pair = self.pair(key);
        *pair = [Some(Entry { key, value }), pair[0]];
    }

    #[inline]
    fn pair(&mut self, key: Key) -> &mut [Option<Entry<T>>; 2] {
        let hash = (key.address ^ key.scope.rotate_left(24)).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40;
        &mut self.pairs[hash as usize & (self.pairs.len() - 1)]
    }
}
