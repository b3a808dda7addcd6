//! A sampling profiler for Linux that gets whole stacks from unmodified binaries.

mod address;
mod agent;
mod aggregate;
mod binary;
mod cli;
mod cure;
mod destination;
mod event;
mod export;
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing;
mod http;
mod import;
mod invoker;
mod library;
mod privileges;
mod process;
mod profile;
mod quantity;
mod runtime;
mod source;
mod symbol;
mod text;
mod unwind;
mod view;

#[doc(hidden)]
pub use cli::run as run_command_line;
