//! Keeps glibc from holding on to what a burst has freed. musl has one heap, and gives memory back by itself.

/// Has threads share one heap. They seldom run at once, and the free end of any other heap is never trimmed.
pub fn share() {
    // SAFETY: the function has no preconditions.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1)
    };
}

pub fn trim() {
    // SAFETY: the function has no preconditions.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0)
    };
}
