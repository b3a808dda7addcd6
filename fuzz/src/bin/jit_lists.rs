#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| stackslice::fuzzing::jit_lists(data));
