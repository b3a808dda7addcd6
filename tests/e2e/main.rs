//! End-to-end tests: the real profiler, on the real kernel, with programs whose stacks are known.

mod agent;
mod agent_http;
mod bad_input;
mod capture;
mod capture_stacks;
mod container;
mod endings;
mod files;
mod gmon;
mod go;
mod inspect;
mod kubernetes;
mod maps;
mod output;
mod perf_data;
mod push;
mod push_server;
mod report;
mod sampling;
mod stacks;
mod symbols;
mod whole_host;
mod workloads;

fn main() -> std::process::ExitCode {
    #[rustfmt::skip]
    let topics = [
        agent::tests(),
        agent_http::tests(),
        bad_input::tests(),
        capture::tests(),
        capture_stacks::tests(),
        container::tests(),
        endings::tests(),
        files::tests(),
        gmon::tests(),
        go::tests(),
        kubernetes::tests(),
        inspect::tests(),
        maps::tests(),
        output::tests(),
        push::tests(),
        report::tests(),
        perf_data::tests(),
        sampling::tests(),
        stacks::tests(),
        symbols::tests(),
        whole_host::tests(),
        workloads::tests(),
    ];
    stackslice_tests::harness::run(topics.into_iter().flatten())
}
