//! Moves a profile's addresses, so that it does not give away how a process or the kernel was laid out.

use foldhash::HashMap;

use super::Profile;
use crate::address::Packer;
use crate::event::names_memory;

impl Profile {
    pub fn anonymize(&mut self) {
        let mut packer = Packer::default();
        let mut members: HashMap<Option<usize>, Vec<&mut u64>> = HashMap::default();
        for location in &mut self.locations {
            let holds = |&index: &usize| {
                self.mappings
                    .get(index)
                    .is_some_and(|mapping| (mapping.start..mapping.limit).contains(&location.address))
            };
            let owner = location.mapping.map(|index| index as usize).filter(holds);
            members.entry(owner).or_default().push(&mut location.address);
        }
        for (index, mapping) in self.mappings.iter_mut().enumerate() {
            let addresses = members.remove(&Some(index)).unwrap_or_default();
            if mapping.path.starts_with("[kernel") {
                // This spans the image and its modules, whose distance would tell where the image is.
                mapping.start = packer.end();
                addresses.into_iter().for_each(|address| *address = packer.place_alone(*address));
                mapping.limit = packer.end();
            } else {
                let len = mapping.limit.saturating_sub(mapping.start);
                let start = packer.place(mapping.start, len);
                addresses.into_iter().for_each(|address| *address = start.wrapping_add(*address - mapping.start));
                (mapping.start, mapping.limit) = (start, start.saturating_add(len));
            }
            // Without a file, the offset is an address.
            if names_memory(mapping.path.as_bytes()) {
                mapping.file_offset = 0;
            }
        }
        let strays = members.into_values().flatten().filter(|address| **address != 0);
        strays.for_each(|address| *address = packer.place_alone(*address));
    }
}
