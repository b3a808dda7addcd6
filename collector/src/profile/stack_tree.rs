//! Stacks interned as a tree, so that those with the same outer frames share them.

use std::hash::BuildHasher;

use foldhash::fast::RandomState;
use hashbrown::HashTable;

use super::LocationId;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct StackId(u32);

impl StackId {
    /// The stack of no frames.
    pub const EMPTY: Self = Self(0);

    /// At most [`StackTree::len`], and larger than the index of the stack's caller.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

#[derive(Clone, Debug, Default)]
pub struct StackTree {
    nodes: Vec<(StackId, LocationId)>,
    index: HashTable<StackId>,
    hasher: RandomState,
}

impl StackTree {
    /// The stack of `caller` with one more frame on top.
    pub fn push(&mut self, caller: StackId, location: LocationId) -> StackId {
        let Self { nodes, index, hasher } = self;
        let node = (caller, location);
        let entry = index.entry(
            hasher.hash_one(node),
            |id| nodes[id.index() - 1] == node,
            |id| hasher.hash_one(nodes[id.index() - 1]),
        );
        *entry
            .or_insert_with(|| {
                nodes.push(node);
                StackId(nodes.len() as u32)
            })
            .get()
    }

    /// The caller and the innermost location of a stack that is not empty.
    pub fn pop(&self, stack: StackId) -> Option<(StackId, LocationId)> {
        self.nodes.get(stack.index().checked_sub(1)?).copied()
    }

    /// A stack's locations, innermost first.
    pub fn locations(&self, mut stack: StackId) -> impl Iterator<Item = LocationId> {
        std::iter::from_fn(move || {
            let (caller, location) = self.pop(stack)?;
            stack = caller;
            Some(location)
        })
    }

    /// Every stack but the empty one, with its caller and innermost location. Callers come first.
    pub fn nodes(&self) -> impl DoubleEndedIterator<Item = (StackId, StackId, LocationId)> {
        self.nodes.iter().enumerate().map(|(index, &(caller, location))| (StackId(index as u32 + 1), caller, location))
    }

    pub fn len(&self) -> usize {
        self.nodes.len()
    }
}

/// Carries stacks over to other trees, and visits the callers that they share only once.
pub struct Translation<'a> {
    from: &'a StackTree,
    /// For each stack, the group that it was last carried over for, and what it became.
    done: Vec<Option<(usize, StackId)>>,
    pending: Vec<(StackId, LocationId)>,
}

impl<'a> Translation<'a> {
    pub fn new(from: &'a StackTree) -> Self {
        Self { from, done: vec![None; from.len() + 1], pending: Vec::new() }
    }

    /// Pushes the locations of `stack` onto `root`. The stacks of one `group` have the same root, in the same tree.
    pub fn of(
        &mut self,
        mut stack: StackId,
        group: usize,
        root: StackId,
        mut push: impl FnMut(StackId, LocationId) -> StackId,
    ) -> StackId {
        let mut result = root;
        while let Some((caller, location)) = self.from.pop(stack) {
            if let Some((_, known)) = self.done[stack.index()].filter(|&(last, _)| last == group) {
                result = known;
                break;
            }
            self.pending.push((stack, location));
            stack = caller;
        }
        while let Some((stack, location)) = self.pending.pop() {
            result = push(result, location);
            self.done[stack.index()] = Some((group, result));
        }
        result
    }
}
