//! A process that misbehaves, or is probed, harms no other.

use stackslice_tests::harness::Test;

pub fn tests() -> Vec<Test> {
    Vec::new()
}
