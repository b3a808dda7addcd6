//! What each function costs, and how much of that passes between it and each caller.

use std::cmp::Reverse;
use std::sync::Arc;

use foldhash::HashMap;

use super::stacks::{Stacks, weigh};
use crate::profile::{NameId, Profile, Sample};

#[derive(Clone, Debug, Default)]
pub struct CallGraph {
    /// The weight of all samples.
    pub whole: u128,
    /// Those that have a share, the largest own share first.
    pub functions: Vec<FunctionCost>,
    /// The weight of the samples in which one function calls another.
    calls: HashMap<(Arc<str>, Arc<str>), u128>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FunctionCost {
    /// As in the profile, so not yet safe to print. The kernel's end in ` [kernel]`.
    pub name: Arc<str>,
    pub own: u128,
    /// With what it calls. A recursive function counts once in each sample.
    pub total: u128,
}

impl CallGraph {
    /// The functions alone.
    pub fn new(profile: &Profile, column: usize) -> Self {
        Self::build(profile, column, false)
    }

    /// Also knows [`Self::callers`] and [`Self::callees`].
    pub fn with_calls(profile: &Profile, column: usize) -> Self {
        Self::build(profile, column, true)
    }

    fn build(profile: &Profile, column: usize, with_calls: bool) -> Self {
        let stacks = Stacks::new(profile);
        let weight = |sample: &Sample| u128::from(sample.values[column]);
        let names: Vec<Arc<str>> = (0..stacks.names.len() as NameId).map(|id| stacks.names.text(id).into()).collect();
        let mut calls = HashMap::default();
        if with_calls {
            let mut ids = HashMap::default();
            let totals = stacks.totals(&weigh(profile, weight), |caller, location, keys| {
                let mut caller = stacks.innermost(caller);
                for &callee in stacks.names.at(location) {
                    let next = ids.len() as u32;
                    keys.extend(caller.replace(callee).map(|caller| *ids.entry((caller, callee)).or_insert(next)));
                }
            });
            let name = |id: NameId| names[id as usize].clone();
            calls.extend(ids.into_iter().map(|((from, to), id)| ((name(from), name(to)), totals[id as usize])));
        }
        let costs = stacks.costs(weight);
        let functions = names.into_iter().zip(costs.own).zip(costs.total);
        Self::sorted(costs.whole, functions.map(|((name, own), total)| FunctionCost { name, own, total }), calls)
    }

    /// The graph of all their samples together.
    pub fn sum<'a>(parts: impl Iterator<Item = &'a Self>) -> Self {
        let (mut whole, mut costs, mut calls) = (0, HashMap::<_, (u128, u128)>::default(), HashMap::default());
        for part in parts {
            whole += part.whole;
            for function in &part.functions {
                let (own, total) = costs.entry(&function.name).or_default();
                (*own, *total) = (*own + function.own, *total + function.total);
            }
            part.calls.iter().for_each(|(call, weight)| *calls.entry(call.clone()).or_default() += weight);
        }
        let functions = costs.into_iter().map(|(name, (own, total))| FunctionCost { name: name.clone(), own, total });
        Self::sorted(whole, functions, calls)
    }

    fn sorted(
        whole: u128,
        functions: impl Iterator<Item = FunctionCost>,
        calls: HashMap<(Arc<str>, Arc<str>), u128>,
    ) -> Self {
        let mut functions: Vec<_> = functions.filter(|function| function.total > 0).collect();
        functions.sort_unstable_by(|a, b| (b.own, b.total, &a.name).cmp(&(a.own, a.total, &b.name)));
        Self { whole, functions, calls }
    }

    /// The heaviest first.
    pub fn callers(&self, name: &str) -> Vec<(Arc<str>, u128)> {
        self.neighbours(|(caller, callee)| (&**callee == name).then_some(caller))
    }

    /// The heaviest first.
    pub fn callees(&self, name: &str) -> Vec<(Arc<str>, u128)> {
        self.neighbours(|(caller, callee)| (&**caller == name).then_some(callee))
    }

    fn neighbours(&self, other: impl Fn(&(Arc<str>, Arc<str>)) -> Option<&Arc<str>>) -> Vec<(Arc<str>, u128)> {
        let calls = self.calls.iter().filter_map(|(call, &weight)| Some((other(call)?.clone(), weight)));
        let mut calls: Vec<_> = calls.collect();
        calls.sort_unstable_by_key(|(name, weight)| (Reverse(*weight), name.clone()));
        calls
    }

    /// Roughly what it takes in memory.
    pub fn bytes(&self) -> usize {
        let names: usize = self.functions.iter().map(|function| function.name.len()).sum();
        names + 64 * (self.functions.len() + self.calls.capacity())
    }
}
