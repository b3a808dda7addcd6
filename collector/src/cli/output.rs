//! The options that say what to write and where, and how frames are named.

use std::io::IsTerminal;
use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::destination::Destination;
use crate::binary::DebugSearch;
use crate::export::Format;
use crate::symbol::SymbolLevel;

#[derive(clap::Args)]
#[command(next_help_heading = "Output")]
pub struct OutputArgs {
    /// Where to write; - for standard output [default: profile.pb.gz]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// The format [default: by the output's name, else pprof]
    #[arg(long, value_name = "NAME")]
    format: Option<Format>,
    /// Also write the counts of samples, as JSON
    #[arg(long, value_name = "FILE")]
    stats: Option<PathBuf>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Symbols")]
pub struct SymbolArgs {
    /// How much to look up
    #[arg(long, value_name = "LEVEL", value_enum, default_value_t)]
    pub symbols: SymbolLevel,
    /// Also look for debug files here; may repeat. DEBUGINFOD_URLS is obeyed too
    #[arg(long, value_name = "DIR")]
    debug_dir: Vec<PathBuf>,
}

pub struct Output {
    pub destination: Destination,
    pub format: Format,
    pub stats: Option<Destination>,
}

impl OutputArgs {
    pub fn check(&self) -> Result<Output> {
        let format = self.format.or_else(|| Format::of_path(self.output.as_ref()?)).unwrap_or(Format::Pprof);
        let default = match format {
            Format::Pprof => "profile.pb.gz",
            Format::Folded => "profile.folded",
            Format::Table => "-",
        };
        let path = self.output.as_deref().unwrap_or(default.as_ref());
        ensure!(self.stats.as_deref() != Some(path), "--stats and -o both name {}; give each its own", path.display());
        let destination = Destination::check(path)?;
        let to_terminal = destination.path().is_none() && std::io::stdout().is_terminal();
        ensure!(!(to_terminal && format == Format::Pprof), "pprof is not text; redirect it, or pass --format table");
        Ok(Output { destination, format, stats: self.stats.as_deref().map(Destination::check).transpose()? })
    }
}

impl Output {
    pub fn uses_stdout(&self) -> bool {
        std::iter::once(&self.destination).chain(&self.stats).any(|destination| destination.path().is_none())
    }
}

impl SymbolArgs {
    pub fn search(&self) -> Result<DebugSearch> {
        for folder in &self.debug_dir {
            ensure!(folder.is_dir(), "--debug-dir {} is not a folder", folder.display());
        }
        let urls = std::env::var("DEBUGINFOD_URLS").unwrap_or_default();
        Ok(DebugSearch {
            directories: self.debug_dir.clone(),
            debuginfod_urls: urls.split_whitespace().map(Into::into).collect(),
        })
    }
}
