//! A comparison as text.

use std::io::{self, Write};

use crate::profile::Profile;
use crate::text::printable;
use crate::view::comparison::{Change, Comparison};
use crate::view::text::heading;

const TITLES: &str = "before   after  change  noise";

pub fn write(profiles: [&Profile; 2], comparison: &Comparison, limit: usize, out: &mut dyn Write) -> io::Result<()> {
    for ((side, profile), runs) in ["before", "after"].into_iter().zip(profiles).zip(comparison.runs) {
        let runs = if runs > 1 { format!(", in {runs} runs") } else { String::new() };
        writeln!(out, "{side:8}{}{runs}", heading(profile))?;
    }
    writeln!(out, "\n{:─^29}   {:─^29}\n{TITLES}   {TITLES}  function", " self ", " total ")?;
    for function in comparison.functions.iter().take(limit) {
        writeln!(out, "{}   {}  {}", cells(&function.own), cells(&function.total), printable(&function.name))?;
    }
    if let more @ 1.. = comparison.functions.len().saturating_sub(limit) {
        writeln!(out, "… and {more} more, which --limit shows")?;
    }
    match comparison.functions.iter().filter(|function| function.is_real()).count() {
        0 => writeln!(out, "\nNo function changed by more than noise."),
        count => writeln!(
            out,
            "\n{} changed by more than noise; ~ is within it.\n\
             A change is in the function's own cost, measured against what stayed the same.",
            functions(count)
        ),
    }
}

pub fn functions(count: usize) -> String {
    format!("{count} function{}", if count == 1 { "" } else { "s" })
}

pub fn growth(change: &Change) -> String {
    match change.shares {
        _ if !change.is_real => "~".into(),
        [0.0, _] => "new".into(),
        [_, 0.0] => "gone".into(),
        _ if change.growth >= 9.0 => format!("×{:.0}", change.growth + 1.0),
        _ => format!("{:+.0}%", 100.0 * change.growth),
    }
}

fn cells(change: &Change) -> String {
    if change.shares == [0.0; 2] {
        return " ".repeat(TITLES.len());
    }
    let [before, after] = change.shares.map(|share| 100.0 * share);
    let noise = if change.noise <= 1.0 { format!("±{:.0}%", (100.0 * change.noise).ceil()) } else { String::new() };
    format!("{before:5.1}%  {after:5.1}%  {:>6}  {noise:>5}", growth(change))
}
