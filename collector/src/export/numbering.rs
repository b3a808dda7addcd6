//! Numbers distinct values from zero, in the order of their first use.

use std::hash::Hash;

use foldhash::HashMap;

pub struct Numbering<T> {
    ids: HashMap<T, u32>,
    pub values: Vec<T>,
}

impl<T> Default for Numbering<T> {
    fn default() -> Self {
        Self { ids: HashMap::default(), values: Vec::new() }
    }
}

impl<T: Clone + Eq + Hash> Numbering<T> {
    pub fn id(&mut self, value: T) -> u32 {
        *self.ids.entry(value).or_insert_with_key(|value| {
            self.values.push(value.clone());
            self.values.len() as u32 - 1
        })
    }
}
