//! The distinct places that frames point to, by file and offset, so that each is symbolised once.

use std::path::PathBuf;
use std::sync::Arc;

use foldhash::HashMap;

use super::tally::reaches_root;
use crate::address::{FileOffset, RunAddress};
use crate::binary::{Binary, BinaryId, Files, Unusable};
use crate::event::{Mapping, Pid, Waiting, WouldWait};
use crate::process::AddressSpace;
use crate::profile::{LocationId, StackId, StackTree};
use crate::unwind::EndReason;

pub type RegionId = u32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Site {
    User(RegionId, FileOffset),
    Kernel(RunAddress),
    Unmapped(RunAddress),
    /// The root of an incomplete stack.
    Truncated(EndReason),
}

/// One part of one file, at the addresses where it was first seen.
pub struct Region {
    key: RegionKey,
    pub mapping: Mapping,
    pub binary: Result<Arc<Binary>, Unusable>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct RegionKey {
    contents: Contents,
    pgoff: FileOffset,
    len: u64,
    start: Option<RunAddress>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Contents {
    Binary(BinaryId),
    Unusable(PathBuf),
    Anonymous(Pid, RunAddress),
}

/// A site's index is its location id in the profile.
#[derive(Default)]
pub struct Sites {
    pub sites: Vec<Site>,
    pub regions: Vec<Region>,
    /// A file that is mapped at several addresses gets a region for each, until these sites are absorbed.
    pub by_place: bool,
    site_ids: HashMap<Site, LocationId>,
    region_ids: HashMap<RegionKey, RegionId>,
}

impl Sites {
    fn intern(&mut self, site: Site) -> LocationId {
        *self.site_ids.entry(site).or_insert_with(|| {
            self.sites.push(site);
            self.sites.len() as LocationId - 1
        })
    }

    fn intern_region(&mut self, key: RegionKey, mapping: &Mapping, binary: Result<Arc<Binary>, Unusable>) -> RegionId {
        *self.region_ids.entry(key).or_insert_with_key(|key| {
            self.regions.push(Region { key: key.clone(), mapping: mapping.clone(), binary });
            self.regions.len() as RegionId - 1
        })
    }

    /// What a stack that ends so stands on.
    pub fn root(&mut self, end: EndReason, stacks: &mut StackTree) -> StackId {
        if reaches_root(end) { StackId::EMPTY } else { stacks.push(StackId::EMPTY, self.intern(Site::Truncated(end))) }
    }

    pub fn kernel(&mut self, address: u64) -> LocationId {
        self.intern(Site::Kernel(RunAddress(address)))
    }

    /// Also says whether the address is mapped, and so keeps its meaning for the space's epoch.
    pub fn user(
        &mut self,
        address: RunAddress,
        pid: Pid,
        space: &AddressSpace,
        files: &Files,
        waiting: Waiting,
    ) -> Result<(LocationId, bool), WouldWait> {
        let Some(mapping) = space.find(address) else { return Ok((self.intern(Site::Unmapped(address)), false)) };
        let binary = files.binary(&mapping.file, waiting)?;
        let contents = match &binary {
            Ok(binary) => Contents::Binary(binary.id),
            Err(_) if mapping.file.is_anonymous() => Contents::Anonymous(pid, mapping.start),
            Err(_) => Contents::Unusable(mapping.file.path.clone()),
        };
        let start = self.by_place.then_some(mapping.start);
        let key = RegionKey { contents, pgoff: mapping.pgoff, len: mapping.end.0 - mapping.start.0, start };
        let region = self.intern_region(key, mapping, binary);
        Ok((self.intern(Site::User(region, mapping.offset_of(address))), true))
    }

    /// Takes in another's sites, and returns the id that each now has.
    pub fn absorb(&mut self, other: &Self) -> Vec<LocationId> {
        let regions = other.regions.iter().map(|region| {
            self.intern_region(RegionKey { start: None, ..region.key.clone() }, &region.mapping, region.binary.clone())
        });
        let regions: Vec<_> = regions.collect();
        let moved = |site| match site {
            Site::User(region, offset) => Site::User(regions[region as usize], offset),
            other => other,
        };
        other.sites.iter().map(|&site| self.intern(moved(site))).collect()
    }
}
