//! End-to-end tests: the real profiler, on the real kernel, with programs whose stacks are known.

mod stacks;

fn main() -> std::process::ExitCode {
    #[rustfmt::skip]
    let topics = [
        stacks::tests(),
    ];
    stackslice_tests::harness::run(topics.into_iter().flatten())
}
