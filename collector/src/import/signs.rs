//! Parts a column that has negative values, as a difference of two profiles does, into increases and decreases.

use crate::profile::{Profile, ValueType};

/// `profile` must be valid, with the bits of a signed number in each value.
pub fn split_columns(profile: &mut Profile) {
    for column in 0..profile.sample_types.len() {
        if profile.samples.iter().all(|sample| sample.values[column].cast_signed() >= 0) {
            continue;
        }
        let ValueType { name, unit } = profile.sample_types[column].clone();
        profile.sample_types[column].name = format!("{name}:increase");
        profile.sample_types.push(ValueType { name: format!("{name}:decrease"), unit });
        for sample in &mut profile.samples {
            let change = sample.values[column].cast_signed();
            sample.values[column] = change.max(0).unsigned_abs();
            sample.values.push(change.min(0).unsigned_abs());
        }
    }
}
