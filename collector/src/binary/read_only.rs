//! The few pages of a binary's code and constants that unwinding has asked to see.

use std::collections::VecDeque;
use std::sync::{PoisonError, RwLock};

use bytes::Bytes;

use super::elf::Elf;
use super::watchdog;
use crate::address::LinkAddress;
use crate::event::{Waiting, WouldWait};

const PAGE: u64 = 4096;
const MAX_PAGES: usize = 64;

/// Pages by file offset, the oldest first. One that could not be read is kept empty.
#[derive(Default)]
pub struct Pages(RwLock<VecDeque<(u64, Bytes)>>);

impl Pages {
    pub fn read(
        &self,
        elf: &Elf,
        address: LinkAddress,
        buffer: &mut [u8],
        waiting: Waiting,
    ) -> Result<bool, WouldWait> {
        let segment = elf.load_at(address).filter(|segment| {
            segment.flags & object::elf::PF_W == 0
                && buffer.len() as u64 <= segment.size - (address.0 - segment.address)
        });
        let Some(start) = segment.and(elf.file_offset(address)) else { return Ok(false) };
        let mut done = 0;
        while done < buffer.len() {
            let offset = start.0.saturating_add(done as u64);
            let page = self.page(elf, offset - offset % PAGE, waiting)?;
            let count = (buffer.len() - done).min((PAGE - offset % PAGE) as usize);
            let Some(bytes) = page.get((offset % PAGE) as usize..).and_then(|rest| rest.get(..count)) else {
                return Ok(false);
            };
            buffer[done..][..count].copy_from_slice(bytes);
            done += count;
        }
        Ok(true)
    }

    pub fn bytes_in_memory(&self) -> usize {
        self.0.read().unwrap_or_else(PoisonError::into_inner).len() * PAGE as usize
    }

    fn page(&self, elf: &Elf, offset: u64, waiting: Waiting) -> Result<Bytes, WouldWait> {
        let pages = self.0.read().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, page)) = pages.iter().find(|(start, _)| *start == offset) {
            return Ok(page.clone());
        }
        drop(pages);
        if waiting == Waiting::Forbidden {
            return Err(WouldWait);
        }
        let contents = elf.contents.clone();
        let page = watchdog::watch(contents.device(), move || {
            let page = contents.read_up_to(offset, PAGE)?;
            contents.check_unchanged().map(|()| page)
        });
        let page = page.flatten().unwrap_or_default();
        let mut pages = self.0.write().unwrap_or_else(PoisonError::into_inner);
        if pages.len() == MAX_PAGES {
            pages.pop_front();
        }
        pages.push_back((offset, page.clone()));
        Ok(page)
    }
}
