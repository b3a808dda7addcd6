//! Who had what mapped when: processes, threads and address spaces. No I/O.

mod address_space;

pub use address_space::AddressSpace;
