//! What a profile takes from the facts of its recording.

use crate::profile::{Accounts, Profile, ValueType};
use crate::source::Facts;

/// A profile's columns and times, without its samples.
pub fn outline(facts: &Facts) -> Profile {
    let samples = ValueType { name: "samples".into(), unit: "count".into() };
    let events = facts.events.iter().map(|event| ValueType { name: event.column.clone(), unit: event.unit.clone() });
    let sample_types: Vec<_> = std::iter::once(samples).chain(events).collect();
    let default_sample_type = facts.events.len().min(1);
    Profile {
        period_type: sample_types[default_sample_type].clone(),
        period: facts.events.first().map_or(0, |event| event.period),
        sample_types,
        default_sample_type,
        start: facts.start,
        duration: facts.duration,
        accounts: Accounts {
            whole_runs: facts.exit_code.is_some().into(),
            failed_runs: facts.exit_code.is_some_and(|code| code != 0).into(),
            ..Accounts::default()
        },
        ..Profile::default()
    }
}
