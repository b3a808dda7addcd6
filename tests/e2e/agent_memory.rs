//! The agent's memory stays bounded, whatever its targets do.

use stackslice_tests::harness::Test;

pub fn tests() -> Vec<Test> {
    Vec::new()
}
