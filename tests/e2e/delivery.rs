//! No interval is lost, and none goes to a server that it was not made for.

use stackslice_tests::harness::Test;

pub fn tests() -> Vec<Test> {
    Vec::new()
}
