//! Parts a column that has negative values, as a difference of two profiles does, into increases and decreases.

use crate::profile::{Profile, ValueType};

/// `profile` must be valid, with the bits of a signed number in each value.
pub fn split_columns(profile: &mut Profile) {
    for column in 0..profile.sample_types.len() {
        if profile.samples.iter().any(|sample| sample.values[column].cast_signed() < 0) {
            split(profile, column, |bits| {
                let change = bits.cast_signed();
                (change.max(0).unsigned_abs(), change.min(0).unsigned_abs())
            });
        }
    }
}

/// Parts in each profile the columns that are parted in the other, as a difference may happen to have no decrease.
pub fn match_columns(one: &mut Profile, other: &mut Profile) {
    split_like(one, other);
    split_like(other, one);
}

fn split_like(profile: &mut Profile, model: &Profile) {
    for column in 0..profile.sample_types.len() {
        let halves = halves(&profile.sample_types[column]);
        if halves.iter().all(|half| model.sample_types.contains(half) && !profile.sample_types.contains(half)) {
            split(profile, column, |increase| (increase, 0));
        }
    }
}

fn halves(ValueType { name, unit }: &ValueType) -> [ValueType; 2] {
    ["increase", "decrease"].map(|half| ValueType { name: format!("{name}:{half}"), unit: unit.clone() })
}

/// `part` gives a value's increase and its decrease.
fn split(profile: &mut Profile, column: usize, part: impl Fn(u64) -> (u64, u64)) {
    let [increases, decreases] = halves(&profile.sample_types[column]);
    let width = profile.sample_types.len();
    profile.sample_types[column] = increases;
    profile.sample_types.push(decreases);
    for sample in &mut profile.samples {
        // While profiles are being merged, the earlier samples lack the later columns.
        sample.values.resize(width, 0);
        let (increase, decrease) = part(sample.values[column]);
        sample.values[column] = increase;
        sample.values.push(decrease);
    }
}
