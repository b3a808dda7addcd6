//! Adds up samples by what their stacks hold, in time linear in the tree of stacks and without recursion.

mod namesakes;

use std::ops::AddAssign;

pub use self::namesakes::{Definition, Namesakes};
use crate::profile::{FrameKind, FrameNames, Location, LocationId, NameId, Profile, Sample, StackId};

pub trait Weight: Copy + Default + PartialEq + AddAssign {}
impl Weight for u128 {}
impl Weight for f64 {}

/// The names by which the views of one profile know functions. Different functions of one name are told apart.
pub fn names(profile: &Profile) -> FrameNames {
    let namesakes = Namesakes::among(Definition::all(profile));
    FrameNames::by_depth(profile, |name, location, depth| match Definition::at(profile, location, depth) {
        Some(definition) => namesakes.label(&definition),
        None => plain_name(name, location),
    })
}

/// Names that do not depend on what else was sampled, and so are the same in any two profiles.
pub fn plain_names(profile: &Profile) -> FrameNames {
    FrameNames::new(profile, plain_name)
}

fn plain_name(name: &str, location: &Location) -> String {
    match location.kind {
        FrameKind::Kernel => format!("{name} [kernel]"),
        _ => name.into(),
    }
}

/// For each stack, by its index, whether one of its functions is `chosen`.
pub fn holding(profile: &Profile, names: &FrameNames, chosen: impl Fn(NameId) -> bool) -> Vec<bool> {
    let mut holds = vec![false; profile.stacks.len() + 1];
    for (stack, caller, location) in profile.stacks.nodes() {
        holds[stack.index()] = holds[caller.index()] || names.at(location).iter().any(|&name| chosen(name));
    }
    holds
}

/// For each stack, by its index, the weight of the samples that end in it or pass through it.
pub fn weigh<W: Weight>(profile: &Profile, weight: impl Fn(&Sample) -> W) -> Vec<W> {
    let mut through = vec![W::default(); profile.stacks.len() + 1];
    profile.samples.iter().for_each(|sample| through[sample.stack.index()] += weight(sample));
    for (stack, caller, _) in profile.stacks.nodes().rev() {
        let callee = through[stack.index()];
        through[caller.index()] += callee;
    }
    through
}

pub struct Stacks<'a> {
    pub profile: &'a Profile,
    pub names: FrameNames,
    depth_first: Vec<StackId>,
}

/// The weights of each function, by its name's id.
pub struct Costs<W> {
    pub whole: W,
    pub own: Vec<W>,
    pub total: Vec<W>,
}

impl<'a> Stacks<'a> {
    /// Functions of one name count as one.
    pub fn new(profile: &'a Profile) -> Self {
        Self::with_names(profile, plain_names(profile))
    }

    pub fn with_names(profile: &'a Profile, names: FrameNames) -> Self {
        let tree = &profile.stacks;
        let mut sizes = vec![1u32; tree.len() + 1];
        tree.nodes().rev().for_each(|(stack, caller, _)| sizes[caller.index()] += sizes[stack.index()]);
        let (mut depth_first, mut next_places) = (vec![StackId::EMPTY; tree.len()], vec![0; tree.len() + 1]);
        for (stack, caller, _) in tree.nodes() {
            let place = next_places[caller.index()];
            depth_first[place as usize] = stack;
            next_places[caller.index()] += sizes[stack.index()];
            next_places[stack.index()] = place + 1;
        }
        Self { profile, names, depth_first }
    }

    pub fn innermost(&self, stack: StackId) -> Option<NameId> {
        self.names.at(self.profile.stacks.pop(stack)?.1).last().copied()
    }

    pub fn costs<W: Weight>(&self, weight: impl Fn(&Sample) -> W) -> Costs<W> {
        let mut own = vec![W::default(); self.names.len()];
        for sample in &self.profile.samples {
            self.innermost(sample.stack).inspect(|&name| own[name as usize] += weight(sample));
        }
        let through = weigh(self.profile, weight);
        let mut total = self.totals(&through, |_, location, keys| keys.extend(self.names.at(location)));
        total.resize(own.len(), W::default());
        Costs { whole: through[StackId::EMPTY.index()], own, total }
    }

    /// For each key, the weight of the samples that have it in any frame: once, however deep a recursion.
    ///
    /// `through` comes from [`weigh`]. `keys_of` adds the keys, small numbers, of a location under a caller.
    pub fn totals<W: Weight>(
        &self,
        through: &[W],
        mut keys_of: impl FnMut(StackId, LocationId, &mut Vec<u32>),
    ) -> Vec<W> {
        let (mut totals, mut is_on_path) = (Vec::new(), Vec::new());
        // Each stack from the root to the current one, with how many keys were on the path before it.
        let mut path: Vec<(StackId, usize)> = Vec::new();
        let (mut on_path, mut keys) = (Vec::<usize>::new(), Vec::new());
        for &stack in self.depth_first.iter().filter(|stack| through[stack.index()] != W::default()) {
            let Some((caller, location)) = self.profile.stacks.pop(stack) else { continue };
            while let Some((_, before)) = path.pop_if(|(left, _)| *left != caller) {
                on_path.drain(before..).for_each(|key| is_on_path[key] = false);
            }
            path.push((stack, on_path.len()));
            keys_of(caller, location, &mut keys);
            for key in keys.drain(..).map(|key| key as usize) {
                if key >= totals.len() {
                    totals.resize(key + 1, W::default());
                    is_on_path.resize(key + 1, false);
                }
                if !std::mem::replace(&mut is_on_path[key], true) {
                    on_path.push(key);
                    totals[key] += through[stack.index()];
                }
            }
        }
        totals
    }
}
