use stackslice_tests::harness::Test;

pub fn tests() -> Vec<Test> {
    Vec::new()
}
