//! The agent shows a profile only to those who may see it, and only of what it was told to sample.

use stackslice_tests::harness::Test;

pub fn tests() -> Vec<Test> {
    Vec::new()
}
