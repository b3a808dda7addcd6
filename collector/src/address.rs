//! The three kinds of code address. Mixing them up is this field's classic bug, so each has a type.

use std::fmt;

macro_rules! address {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub u64);

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{:#x}", self.0)
            }
        }
    };
}

address!(
    /// Where a byte is in a running process, or in the kernel.
    RunAddress
);
address!(
    /// How far a byte is from the start of its file.
    FileOffset
);
address!(
    /// The address that the linker gave a byte. Symbols and DWARF speak in these.
    LinkAddress
);
