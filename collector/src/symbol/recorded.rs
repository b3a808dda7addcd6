//! Names from the symbols that a recorder stored, for a file that is not at hand.

use super::{FileSymbols, Resolved, SourceFrame, SymbolLevel, Symbolizer};
use crate::address::FileOffset;
use crate::binary::{Binary, Demangler, Unusable};
use crate::event::Mapping;

impl Symbolizer {
    /// Looks up sorted, distinct offsets in a mapping's file or, failing that, in what the recording says of it.
    pub fn mapped(
        &mut self,
        mapping: &Mapping,
        binary: &Result<std::sync::Arc<Binary>, Unusable>,
        offsets: &[FileOffset],
    ) -> FileSymbols {
        let advice = match binary {
            Ok(binary) => return self.user(binary, offsets),
            Err(unusable) => Some(unusable.to_string()),
        };
        let Some(symbols) = mapping.file.symbols.as_ref().filter(|_| self.settings.level != SymbolLevel::None) else {
            return FileSymbols { advice, ..FileSymbols::default() };
        };
        let mut demangler = Demangler::default();
        let resolve = |&offset| {
            let frame = symbols.function_at(mapping.pgoff, offset).map(|name| SourceFrame {
                name: demangler.demangle(name),
                system_name: name.clone(),
                ..SourceFrame::default()
            });
            Resolved { named: frame.is_some(), frames: frame.into_iter().collect() }
        };
        FileSymbols { resolved: offsets.iter().map(resolve).collect(), has_lines: false, advice }
    }
}
