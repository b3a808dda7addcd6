//! Gives a compiler generics to instantiate and optimise.

use std::collections::{BTreeMap, HashSet};
use std::fmt::Debug;
use std::hash::Hash;

fn tally<Key: Clone + Debug + Hash + Ord>(mut keys: Vec<Key>) -> String {
    keys.sort();
    let distinct: HashSet<_> = keys.iter().cloned().collect();
    let mut counts = BTreeMap::new();
    for key in keys {
        *counts.entry(key).or_insert(0) += 1;
    }
    format!("{counts:?} {distinct:?}")
}

#[derive(Clone, Debug, Hash, PartialEq, Eq, PartialOrd, Ord)]
struct Word(usize, String);

fn main() {
    println!("{}", tally(std::env::args().map(|word| Word(word.len(), word)).collect()));
}
