//! Where the checkout, the build products and the downloaded tools are.

use std::env;
use std::path::{Path, PathBuf};

pub fn checkout() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask lies inside the checkout")
}

/// Cargo's target folder.
pub fn target() -> PathBuf {
    checkout().join(env::var_os("CARGO_TARGET_DIR").unwrap_or_else(|| "target".into()))
}

/// Tools and kernels, which outlive `cargo clean` and are shared between checkouts.
pub fn cache() -> PathBuf {
    env::home_dir().unwrap_or_else(target).join(".cache/stackslice")
}
