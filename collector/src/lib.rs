//! A sampling profiler for Linux that gets whole stacks from unmodified binaries.

mod address;
mod agent;
mod aggregate;
mod binary;
mod cli;
mod event;
mod export;
mod http;
mod import;
mod process;
mod profile;
mod source;
mod symbol;
mod text;
mod unwind;

#[doc(hidden)]
pub use cli::run as run_command_line;
