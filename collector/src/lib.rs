//! A sampling profiler for Linux that gets whole stacks from unmodified binaries.

mod address;
mod binary;
mod event;
mod export;
mod process;
mod profile;
mod symbol;
mod text;
mod unwind;
