//! How `record` writes a capture: its options, and the sink that feeds a capture, a profile or both.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use super::output::{Kind, Output};
use crate::aggregate::Collector;
use crate::binary::Files;
use crate::destination::{Destination, Unpublished};
use crate::event::{Event, Sink, Waiting, WouldWait};
use crate::source::Facts;
use crate::source::capture::{CaptureSink, Options, Writer};
use crate::symbol::{SymbolLevel, Symbolizer};

#[derive(clap::Args)]
#[command(next_help_heading = "Captures (-o FILE.slices)")]
pub struct CaptureArgs {
    /// Keep every stack byte and register, and so whatever secrets they hold
    #[arg(long)]
    raw_stacks: bool,
    /// Also store the binaries that are mapped
    #[arg(long)]
    bundle: bool,
    /// Writes a capture beside a profile, to test that the same events give the same stacks both ways.
    #[arg(long, hide = true)]
    also_capture: Option<PathBuf>,
}

impl CaptureArgs {
    /// Where the capture goes, if one is wanted.
    pub fn check(&self, output: &Output) -> Result<Option<Destination>> {
        let destination = match output.kind {
            Kind::Capture => Some(output.destination.clone()),
            Kind::Profile(_) => self.also_capture.as_deref().map(Destination::check).transpose()?,
        };
        for (flag, is_given) in [("--raw-stacks", self.raw_stacks), ("--bundle", self.bundle)] {
            ensure!(destination.is_some() || !is_given, "{flag} is for captures; add -o FILE.slices");
        }
        ensure!(
            output.kind != Kind::Capture || output.stats.is_none(),
            "a capture is not unwound until it is read; pass --stats to `stackslice report`"
        );
        Ok(destination)
    }

    pub fn start(&self, destination: &Destination, facts: &Facts, files: &Arc<Files>) -> Result<(Writer, Unpublished)> {
        let mut symbolizer = Symbolizer::new(files.clone(), SymbolLevel::Names);
        let name_kernel = Box::new(move |addresses: &[_]| {
            let resolved = symbolizer.kernel(addresses).resolved.into_iter();
            resolved.map(|mut at| Some(at.frames.pop().filter(|_| at.named)?.name)).collect()
        });
        let options = Options { raw_stacks: self.raw_stacks, bundle: self.bundle, files: files.clone(), name_kernel };
        let started = destination
            .open_private()
            .and_then(|(file, rest)| Ok((Writer::start(Box::new(file), facts, options)?, rest)));
        started.with_context(|| destination.cannot_write())
    }
}

pub struct Sinks {
    pub collector: Option<Collector>,
    pub capture: Option<CaptureSink>,
}

impl Sink for Sinks {
    fn accept(&mut self, event: &Event<'_>, waiting: Waiting) -> Result<(), WouldWait> {
        // Neither may take the event unless both do.
        self.capture.iter().try_for_each(|capture| capture.prepare(event, waiting))?;
        self.collector.iter_mut().try_for_each(|collector| collector.accept(event, waiting))?;
        self.capture.iter_mut().for_each(|capture| capture.add(event));
        Ok(())
    }
}
