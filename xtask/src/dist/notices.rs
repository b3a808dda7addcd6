//! Gathers the licences of all that is linked into the static binary.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::Value;
use xshell::{Shell, cmd};

use super::ARCHES;

const NOTICE_NAMES: [&str; 4] = ["LICENSE", "LICENCE", "COPYING", "NOTICE"];

pub fn write(sh: &Shell, documents: &Path) -> Result<()> {
    let folder = sh.create_dir(documents.join("third-party"))?;
    let sysroot = cmd!(sh, "rustc --print sysroot").read()?;
    sh.copy_file(Path::new(&sysroot).join("share/doc/rust/COPYRIGHT-library.html"), folder.join("rust.html"))?;
    sh.copy_file("/usr/share/doc/musl/copyright", folder.join("musl.txt"))?;
    Ok(sh.write_file(folder.join("crates.txt"), of_crates(sh)?)?)
}

/// Each text once, under the names of the crates that carry it.
fn of_crates(sh: &Shell) -> Result<String> {
    let targets = ARCHES.map(|arch| format!("{}-unknown-linux-musl", arch.name()));
    let tree = cmd!(sh, "cargo tree --locked --package stackslice --edges normal,no-proc-macro --prefix none")
        .args(targets.iter().flat_map(|target| ["--target", target]))
        .read()?;
    let linked: BTreeSet<_> = tree.lines().collect();
    let metadata = cmd!(sh, "cargo metadata --locked --format-version 1")
        .args(targets.iter().flat_map(|target| ["--filter-platform", target]))
        .read()?;
    let metadata: Value = serde_json::from_str(&metadata)?;

    let mut holders = BTreeMap::<_, Vec<_>>::new();
    for package in metadata["packages"].as_array().context("cargo listed no packages")? {
        let field = |name: &str| package[name].as_str().unwrap_or_default();
        let name = format!("{} v{}", field("name"), field("version"));
        // Our own package is listed with its path, and so does not match.
        if !linked.contains(&*name) {
            continue;
        }
        let mut texts = Vec::new();
        for path in sh.read_dir(Path::new(field("manifest_path")).with_file_name(""))? {
            let file = path.file_name().unwrap_or_default().to_string_lossy().to_uppercase();
            if path.is_file() && NOTICE_NAMES.iter().any(|start| file.starts_with(start)) {
                texts.push(String::from_utf8_lossy(&sh.read_binary_file(path)?).trim().to_owned());
            }
        }
        if texts.is_empty() {
            texts.push(format!("Published without a licence file. See {}", field("repository")));
        }
        for text in texts {
            holders.entry(text).or_default().push(format!("{name} ({})", field("license")));
        }
    }
    let rule = "=".repeat(80);
    let section =
        |(text, crates): (String, Vec<String>)| format!("{rule}\n{}\n{rule}\n\n{text}\n\n", crates.join("\n"));
    Ok(holders.into_iter().map(section).collect())
}
