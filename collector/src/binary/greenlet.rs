//! Finds the functions of Python's greenlet library above which a stack holds no true frames.
//!
//! Greenlets share their thread's stack, and are copied out of it and back in at each switch. Above the place where a
//! greenlet was started lies whatever another one left there, and the unwind tables do not say so.

use std::ops::Range;
use std::os::unix::ffi::OsStrExt;

use super::{Located, Symbol, SymbolTable};
use crate::address::LinkAddress;

/// `greenlet::UserGreenlet::inner_bootstrap`, which is exported from version 2 on. Its parameters vary.
const ENTRY: &str = "_ZN8greenlet12UserGreenlet15inner_bootstrap";
/// A static function, which only a file that is not stripped names.
const SWITCH: &str = "slp_switch";
/// The library has a few hundred functions, and each name is a read from the file.
const MAX_FUNCTIONS: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The outermost function of every greenlet but a thread's first.
    Entry,
    /// Overwrites the stack above itself with that of another greenlet.
    Switch,
}

/// Empty for any other file.
#[derive(Default)]
pub struct Greenlet(Vec<(Range<u64>, Role)>);

impl Greenlet {
    pub fn find(file: &Located) -> Self {
        let is_greenlet = file.path.file_name().is_some_and(|name| name.as_bytes().starts_with(b"_greenlet."));
        is_greenlet.then(|| Self::from_symbols(file)).flatten().unwrap_or_default()
    }

    pub fn role_at(&self, address: LinkAddress) -> Option<Role> {
        self.0.iter().find(|(function, _)| function.contains(&address.0)).map(|&(_, role)| role)
    }

    fn from_symbols(file: &Located) -> Option<Self> {
        let table = SymbolTable::full(&file.elf).ok()?.or_else(|| SymbolTable::dynamic(&file.elf).ok()?)?;
        let mut functions = Vec::new();
        let collect = |symbol: Symbol| {
            if symbol.kind == object::elf::STT_FUNC && functions.len() < MAX_FUNCTIONS {
                functions.push(symbol);
            }
        };
        table.for_each(collect).ok()?;
        let known = functions.iter().filter_map(|function| {
            let role = match table.name(function)? {
                name if name.starts_with(ENTRY) => Role::Entry,
                name if name == SWITCH => Role::Switch,
                _ => return None,
            };
            Some((function.address..function.address.saturating_add(function.size), role))
        });
        Some(Self(known.collect()))
    }
}
