//! Every development chore: `cargo xtask --help` lists them.

mod ebpf;
mod places;

use std::process::ExitCode;

use clap::Parser;
use xshell::Shell;

/// Development chores for stackslice
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Chore {
    /// Rebuild the BPF objects that are checked in under collector/bpf
    BuildEbpf {
        /// Change nothing, and fail if an object differs from its source
        #[arg(long)]
        check: bool,
    },
}

fn main() -> ExitCode {
    let outcome = if ebpf::called_as_rustc_wrapper() { ebpf::wrap_rustc() } else { perform(Chore::parse()) };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("xtask: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn perform(chore: Chore) -> anyhow::Result<()> {
    let sh = Shell::new()?;
    sh.change_dir(places::checkout());
    match chore {
        Chore::BuildEbpf { check } => ebpf::build(&sh, check),
    }
}
