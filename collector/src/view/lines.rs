//! What each line of source costs.

use std::cmp::Reverse;

use foldhash::HashMap;
use smallvec::SmallVec;

use super::stacks::{Stacks, weigh};
use crate::profile::{Line, Location, Profile};

pub struct LineCost<'a> {
    pub file: &'a str,
    pub line: u32,
    /// The first by name, of the functions that the line belongs to: a template has many.
    pub function: &'a str,
    /// With what it calls that has no lines, such as the kernel or a stripped library.
    pub own: u128,
    pub total: u128,
}

/// The largest own share first.
pub fn costs(profile: &Profile) -> Vec<LineCost<'_>> {
    let (mut costs, mut ids) = (Vec::new(), HashMap::default());
    let mut id = |&Line { function, line }: &Line| {
        let function = &profile.functions[function as usize];
        let (file, function) = (&*function.file, &*function.name);
        (line != 0 && !file.is_empty()).then(|| {
            let id = *ids.entry((file, line)).or_insert_with(|| {
                costs.push(LineCost { file, line, function, own: 0, total: 0 });
                costs.len() - 1
            });
            costs[id].function = costs[id].function.min(function);
            id as u32
        })
    };
    let lines = |location: &Location| location.lines.iter().filter_map(&mut id).collect();
    let by_location: Vec<SmallVec<[u32; 4]>> = profile.locations.iter().map(lines).collect();

    let mut innermost = vec![None; profile.stacks.len() + 1];
    for (stack, caller, location) in profile.stacks.nodes() {
        innermost[stack.index()] = by_location[location as usize].first().copied().or(innermost[caller.index()]);
    }
    let column = profile.default_sample_type;
    for sample in &profile.samples {
        innermost[sample.stack.index()].inspect(|&id| costs[id as usize].own += u128::from(sample.values[column]));
    }
    let through = weigh(profile, |sample| u128::from(sample.values[column]));
    let totals =
        Stacks::new(profile).totals(&through, |_, location, keys| keys.extend(&by_location[location as usize]));
    costs.iter_mut().zip(totals).for_each(|(cost, total)| cost.total = total);
    costs.retain(|cost| cost.total > 0);
    costs.sort_unstable_by_key(|cost| (Reverse((cost.own, cost.total)), cost.file, cost.line));
    costs
}
