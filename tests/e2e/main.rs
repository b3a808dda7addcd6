//! End-to-end tests: the real profiler, on the real kernel, with programs whose stacks are known.

mod go;
mod stacks;

fn main() -> std::process::ExitCode {
    #[rustfmt::skip]
    let topics = [
        go::tests(),
        stacks::tests(),
    ];
    stackslice_tests::harness::run(topics.into_iter().flatten())
}
