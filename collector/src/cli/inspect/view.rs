//! What is shown of times, addresses and arguments: the truth or, with `--anonymize`, what can be shared.

use std::path::PathBuf;

use foldhash::HashMap;
use serde_json::Value;

use super::rows::{Cell, Row, row};
use crate::address::{Packer, RunAddress};
use crate::event::{Mapping, names_memory};

/// Past this the places are forgotten, and a mapping that is seen again gets a new one.
const MAX_PLACES: usize = 1 << 20;

pub struct View {
    pub origin: u64,
    disguise: Option<Disguise>,
}

#[derive(Default)]
struct Disguise {
    packer: Packer,
    /// A child's copy of a mapping gets the same place.
    places: HashMap<(RunAddress, RunAddress, PathBuf), u64>,
}

impl View {
    pub fn new(anonymize: bool) -> Self {
        Self { origin: 0, disguise: anonymize.then(Disguise::default) }
    }

    pub fn time(&self, time: Option<u64>) -> Cell {
        Cell::Time(time.map(|time| time.saturating_sub(self.origin)))
    }

    pub fn arguments(&self, arguments: Option<&[String]>) -> Value {
        arguments.filter(|_| self.disguise.is_none()).into()
    }

    /// `within` is the mapping that holds the address, if any does.
    pub fn address(&mut self, address: RunAddress, within: Option<&Mapping>) -> Cell {
        Cell::Address(match (&mut self.disguise, within) {
            (None, _) => address.0,
            (Some(Disguise { packer, .. }), None) => packer.place_alone(address.0),
            (Some(Disguise { packer, places }), Some(Mapping { start, end, file, .. })) => {
                if places.len() > MAX_PLACES {
                    places.clear();
                }
                let place = || packer.place(start.0, end.0.saturating_sub(start.0));
                let moved = places.entry((*start, *end, file.path.clone())).or_insert_with(place);
                moved.wrapping_add(address.0.wrapping_sub(start.0))
            }
        })
    }

    /// Without a file, the kernel gives an address as the offset.
    pub fn offset(&self, address: RunAddress, within: &Mapping) -> Cell {
        let is_address = self.disguise.is_some() && names_memory(within.file.path.as_os_str().as_encoded_bytes());
        Cell::Address(if is_address { address.0 - within.start.0 } else { within.offset_of(address).0 })
    }

    pub fn mapping(&mut self, mapping: &Mapping) -> Row {
        // Old recordings stretch the kernel to the end of memory, so that its size tells where it begins.
        let is_hidden = self.disguise.is_some() && mapping.file.path.to_string_lossy().starts_with("[kernel");
        let mapping = &Mapping { end: if is_hidden { mapping.start } else { mapping.end }, ..mapping.clone() };
        row![
            "start": self.address(mapping.start, Some(mapping)),
            "end": self.address(mapping.end, Some(mapping)),
            "offset": self.offset(mapping.start, mapping),
            "file": mapping.file.path.to_string_lossy(),
            "build_id": mapping.file.build_id.as_ref().map(ToString::to_string).filter(|id| !id.is_empty()),
        ]
    }
}
