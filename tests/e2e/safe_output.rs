//! A recording leaks nothing, and destroys or loses no result.

use stackslice_tests::harness::Test;

pub fn tests() -> Vec<Test> {
    Vec::new()
}
