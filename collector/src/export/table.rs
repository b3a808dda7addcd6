//! A text table of each function's self and total share.

use std::cmp::Reverse;
use std::io::{self, Write};

use crate::profile::{FrameKind, FrameNames, NameId, Profile};
use crate::text::{amount, printable};

#[derive(Clone, Copy, Default)]
struct Row {
    own: u128,
    total: u128,
    /// The sample last added to `total`, so that recursion counts once.
    last_sample: Option<usize>,
}

pub fn write(profile: &Profile, out: &mut impl Write) -> io::Result<()> {
    let names = FrameNames::new(profile, |name, location| match location.kind {
        FrameKind::Kernel => format!("{} [kernel]", printable(name)),
        _ => printable(name).into_owned(),
    });
    let sum = |column: usize| -> u128 { profile.samples.iter().map(|sample| u128::from(sample.values[column])).sum() };
    let whole = sum(profile.default_sample_type);
    let shown = &profile.sample_types[profile.default_sample_type];

    write!(out, "{}: {}", printable(&shown.name), amount(whole, &shown.unit))?;
    if profile.default_sample_type != 0 && profile.sample_types[0].name == "samples" {
        let scope = if profile.sample_types.len() > 2 { " of all events" } else { "" };
        write!(out, ", samples{scope}: {}", sum(0))?;
    }
    if !profile.duration.is_zero() {
        write!(out, ", duration: {}", amount(profile.duration.as_nanos(), "nanoseconds"))?;
    }
    writeln!(out, "\n")?;

    let rows = rows(profile, &names);
    let cell = |value| amount(value, &shown.unit);
    let values = rows.iter().flat_map(|(_, row)| [row.own, row.total]);
    let width = values.map(|value| cell(value).chars().count()).fold("total".len(), usize::max);
    writeln!(out, " self%  {:>width$}  total%  {:>width$}  function", "self", "total")?;
    for (name, row) in rows {
        for value in [row.own, row.total] {
            let share = 100.0 * value as f64 / whole as f64;
            write!(out, "{share:5.1}%  {:>width$}  ", cell(value))?;
        }
        writeln!(out, "{}", names.text(name))?;
    }
    Ok(())
}

/// The functions that have a share, the largest self share first.
fn rows(profile: &Profile, names: &FrameNames) -> Vec<(NameId, Row)> {
    let mut rows = vec![Row::default(); names.len()];
    for (index, sample) in profile.samples.iter().enumerate() {
        let value = u128::from(sample.values[profile.default_sample_type]);
        let locations = profile.stacks.locations(sample.stack);
        let mut own = value;
        for &name in locations.flat_map(|location| names.at(location).iter().rev()) {
            let row = &mut rows[name as usize];
            if row.last_sample.replace(index) != Some(index) {
                row.own += std::mem::take(&mut own);
                row.total += value;
            }
        }
    }
    let mut rows: Vec<_> = (0..).zip(rows).filter(|(_, row)| row.total > 0).collect();
    rows.sort_unstable_by_key(|&(name, row)| (Reverse((row.own, row.total)), names.text(name)));
    rows
}
