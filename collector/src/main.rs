//! The `stackslice` command.

fn main() -> std::process::ExitCode {
    stackslice::run_command_line(std::env::args_os()).into()
}
