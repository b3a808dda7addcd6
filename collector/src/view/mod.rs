//! What the terminal views compute from a profile, and their text. Nothing here opens a file.

mod call_graph;
mod call_tree;
pub mod comparison;
mod focus;
mod lines;
mod stacks;
pub mod summary;
#[cfg(test)]
mod tests;
pub mod text;

pub use call_graph::{CallGraph, FunctionCost};
pub use focus::{Focus, Pattern};
pub use lines::native_without_lines;
pub use stacks::Namesakes;

/// Zero of nothing is 0%.
pub fn percent(part: u128, whole: u128) -> f64 {
    100.0 * part as f64 / whole.max(1) as f64
}
