//! Says why a file's names or lines are missing, and what to do about it.

use std::path::{Path, PathBuf};

use crate::binary::{FetchFailure, Unusable};

/// What one lookup lacked.
#[derive(Default)]
pub struct Lacks {
    pub fault: Option<Unusable>,
    pub ignored: Option<(PathBuf, Unusable)>,
    pub fetch: Option<FetchFailure>,
    pub supplement: Option<PathBuf>,
    pub split_units: bool,
    /// A debug file would have helped, and none was found.
    pub debug_file: bool,
    pub names: bool,
}

impl Lacks {
    pub fn advice(self, binary: &Path) -> Option<String> {
        let lacks_a_file = self.debug_file || self.split_units || self.supplement.is_some();
        Some(match self {
            Self { fault: Some(fault), .. } => fault.to_string(),
            Self { ignored: Some((path, why)), .. } if lacks_a_file => format!("{} was ignored: {why}", path.display()),
            Self { supplement: Some(path), .. } => {
                format!(
                    "part of its DWARF is in {}, which was not found: pass its folder with --debug-dir",
                    path.display()
                )
            }
            Self { split_units: true, .. } => {
                "its inlined calls are in .dwo or .dwp files that were not found: pass their folder with --debug-dir"
                    .into()
            }
            Self { fetch: Some(FetchFailure::Missing), names: true, .. } => {
                format!("it is stripped, and no debuginfod server knows it: {}", cure(binary)?)
            }
            Self { fetch: Some(FetchFailure::Missing), .. } => return None,
            Self { fetch: Some(failure), .. } => failure.to_string(),
            Self { names: true, debug_file: true, .. } => {
                format!("it is stripped: {}, or set DEBUGINFOD_URLS", cure(binary)?)
            }
            _ => return None,
        })
    }
}

fn cure(binary: &Path) -> Option<&'static str> {
    let name = binary.file_name()?.to_string_lossy();
    let is_under = |folders: &[&str]| folders.iter().any(|folder| binary.starts_with(folder));
    if name == "[vdso]" {
        None
    } else if ["libc.so.6", "libm.so.6", "ld-linux"].iter().any(|start| name.starts_with(start)) {
        Some("install libc6-dbg or glibc-debuginfo")
    } else if is_under(&["/usr", "/lib", "/lib64", "/bin", "/sbin"]) && !is_under(&["/usr/local"]) {
        Some("install its -dbgsym or -debuginfo package")
    } else {
        Some("pass the folder of its debug file or of an unstripped copy with --debug-dir")
    }
}
