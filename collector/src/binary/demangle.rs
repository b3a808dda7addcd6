//! Turns the linker's names for C++ and Rust functions back into the programmer's.

use std::fmt::{self, Write};
use std::sync::Arc;

use cpp_demangle::{DemangleOptions, ParseOptions};
use hashbrown::HashMap;

/// Back references let a short mangled name stand for an enormous one. Longer names are cut, and end in `…`.
const MAX_DEMANGLED: usize = 4096;
const MAX_DEPTH: u32 = 160;

/// Demangles each name once.
#[derive(Default)]
pub struct Demangler(HashMap<Arc<str>, Arc<str>, foldhash::fast::RandomState>);

impl Demangler {
    pub fn demangle(&mut self, name: &Arc<str>) -> Arc<str> {
        if !name.starts_with("_Z") && !name.starts_with("_R") {
            return name.clone();
        }
        self.0.entry(name.clone()).or_insert_with(|| demangle(name).map_or_else(|| name.clone(), Arc::from)).clone()
    }
}

fn demangle(name: &str) -> Option<String> {
    if let Some(target) = name.strip_suffix("@plt").filter(|target| !target.contains('@')) {
        return Some(demangle(target)? + "@plt");
    }
    let mut output = Bounded { text: String::with_capacity(256), is_full: false };
    // Rust's older mangling is also valid C++, so Rust goes first.
    let written = match rustc_demangle::try_demangle(name) {
        Ok(rust) => write!(output, "{rust:#}"),
        Err(_) => {
            // ThinLTO's suffix differs from build to build and says nothing about the code.
            let name = name.split_once(".llvm.").map_or(name, |(name, _)| name);
            let parsed =
                cpp_demangle::Symbol::new_with_options(name, &ParseOptions::default().recursion_limit(MAX_DEPTH));
            parsed.ok()?.structured_demangle(&mut output, &DemangleOptions::new().recursion_limit(2 * MAX_DEPTH))
        }
    };
    if output.is_full { Some(output.text + "…") } else { written.ok().map(|()| output.text) }
}

struct Bounded {
    text: String,
    is_full: bool,
}

impl Write for Bounded {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.is_full |= self.text.len() + text.len() > MAX_DEMANGLED;
        if self.is_full { Err(fmt::Error) } else { self.text.write_str(text) }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn cpp_and_both_rust_manglings_are_undone_within_a_bound() {
        let demangle = |name: &str| super::Demangler::default().demangle(&name.into()).to_string();
        assert_eq!(demangle("_ZN5shape4areaEi"), "shape::area(int)");
        assert_eq!(demangle("_ZN5shape4areaEi@plt"), "shape::area(int)@plt");
        assert_eq!(demangle("_ZN5shape4area17h0123456789abcdefE.llvm.42"), "shape::area");
        assert_eq!(demangle("_RNvCs1234_5shape4area"), "shape::area");
        assert_eq!(demangle("_Zounds"), "_Zounds");
        let doubling: String = "0123456789ABCDEFGHIJKLMNOPQRSTUV".chars().map(|n| format!("S_IS{n}_S{n}_E")).collect();
        let cut = demangle(&format!("_Z1f1pIiiE{doubling}"));
        assert!(cut.ends_with('…') && cut.len() < 5000, "{cut}");
    }
}
