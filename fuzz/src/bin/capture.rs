#![no_main]

use libfuzzer_sys::{fuzz_mutator, fuzz_target, fuzzer_mutate};
use stackslice::fuzzing::{capture, mutate_capture};

fuzz_target!(|data: &[u8]| capture(data));

fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    // One change in eight is to the file itself, which tries the recovery from damage.
    let within_block = |buffer: &mut [u8], len| fuzzer_mutate(buffer, len, buffer.len());
    match (!seed.is_multiple_of(8)).then(|| mutate_capture(&data[..size], seed, within_block)).flatten() {
        Some(changed) if changed.len() <= max_size => {
            data[..changed.len()].copy_from_slice(&changed);
            changed.len()
        }
        _ => fuzzer_mutate(data, size, max_size),
    }
});
