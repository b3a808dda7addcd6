//! Markdown tables, and the closing one that sets results against their targets.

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
        self.targets.push((measure.into(), [count.to_string(), must.into(), "0".into(), verdict.into()]));
    }

    pub fn print_targets(self) {
        if !self.targets.is_empty() {
            println!("### Targets\n");
            let table = Table::new(&["Measure", "Result", "Must reach", "Aim for", "Verdict"]);
            self.targets.into_iter().for_each(|(measure, cells)| table.row(&measure, cells));
        }
    }
}
