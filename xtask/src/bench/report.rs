//! Markdown tables, and the closing one that sets results against their targets.

use anyhow::{Result, ensure};

use super::figures::times;

/// Prints a row as soon as it has it, so that a long run shows its progress. Ends with a blank line when dropped.
pub struct Table;

impl Table {
    pub fn new(headings: &[&str]) -> Self {
        println!("| {} |\n| --- |{}", headings.join(" | "), " ---: |".repeat(headings.len() - 1));
        Self
    }

    pub fn row(&self, name: &str, cells: impl IntoIterator<Item = String>) {
        println!("| {name} | {} |", Vec::from_iter(cells).join(" | "));
    }
}

impl Drop for Table {
    fn drop(&mut self) {
        println!();
    }
}

#[derive(Default)]
pub struct Report {
    targets: Vec<(String, [String; 4])>,
    /// The measures that had to reach a figure, and missed it or gave none.
    unmet: Vec<String>,
}

impl Report {
    /// Notes a ratio that must be at most `must`, and is best at most `aim`.
    pub fn ratio(&mut self, measure: &str, ratio: Option<f64>, must: f64, aim: f64) {
        let verdict = match ratio {
            None => "not measured",
            Some(ratio) if ratio <= aim => "aim met",
            Some(ratio) if ratio <= must => "met",
            Some(_) => "**missed**",
        };
        if !ratio.is_some_and(|ratio| ratio <= must) {
            self.unmet.push(measure.into());
        }
        self.targets.push((measure.into(), [times(ratio), format!("{must}×"), format!("{aim}×"), verdict.into()]));
    }

    /// Notes a count that must be zero or, unless `required`, is best zero.
    pub fn none_of(&mut self, measure: &str, count: u64, required: bool) {
        let (must, verdict) = match (required, count) {
            (true, 0) => ("0", "met"),
            (true, _) => ("0", "**missed**"),
            (false, 0) => ("", "aim met"),
            (false, _) => ("", "aim missed"),
        };
        if required && count > 0 {
            self.unmet.push(measure.into());
        }
        self.targets.push((measure.into(), [count.to_string(), must.into(), "0".into(), verdict.into()]));
    }

    /// Prints the closing table, and fails unless each figure that must be reached was.
    pub fn conclude(self) -> Result<()> {
        if !self.targets.is_empty() {
            println!("### Targets\n");
            let table = Table::new(&["Measure", "Result", "Must reach", "Aim for", "Verdict"]);
            self.targets.into_iter().for_each(|(measure, cells)| table.row(&measure, cells));
        }
        ensure!(self.unmet.is_empty(), "missed or not measured: {}", self.unmet.join("; "));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn passes(note: impl FnOnce(&mut Report)) -> bool {
        let mut report = Report::default();
        note(&mut report);
        report.conclude().is_ok()
    }

    #[test]
    fn a_must_that_is_missed_or_not_measured_fails_and_a_missed_aim_does_not() {
        assert!(passes(|report| report.ratio("time", Some(0.5), 0.5, 0.2)));
        for ratio in [Some(0.51), Some(f64::NAN), None] {
            assert!(!passes(|report| report.ratio("time", ratio, 0.5, 0.2)), "{ratio:?}");
        }
        assert!(passes(|report| report.none_of("losses", 0, true)));
        assert!(passes(|report| report.none_of("losses", 1, false)));
        assert!(!passes(|report| report.none_of("losses", 1, true)));
    }
}
