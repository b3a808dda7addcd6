//! Small reads that cannot fault. Memory that cannot be read comes back as zeros.

use core::mem::MaybeUninit;

use aya_ebpf::helpers::generated::{bpf_probe_read_kernel, bpf_probe_read_user};

/// Types for which any bytes are a valid value.
pub trait Integers: Copy {}
impl Integers for u32 {}
impl Integers for u64 {}
impl<const N: usize> Integers for [u64; N] {}

/// A field of a kernel structure.
#[inline(always)]
pub fn kernel<T: Integers>(structure: u64, offset: u32) -> T {
    let mut value = MaybeUninit::<T>::uninit();
    let address = structure.wrapping_add(offset.into());
    // SAFETY: the helper fills all of `value`, with zeros when it fails.
    unsafe {
        bpf_probe_read_kernel(value.as_mut_ptr().cast(), size_of::<T>() as u32, address as _);
        value.assume_init()
    }
}

#[inline(always)]
pub fn user<T: Integers>(address: u64) -> T {
    let mut value = MaybeUninit::<T>::uninit();
    // SAFETY: the helper fills all of `value`, with zeros when it fails.
    unsafe {
        bpf_probe_read_user(value.as_mut_ptr().cast(), size_of::<T>() as u32, address as _);
        value.assume_init()
    }
}
