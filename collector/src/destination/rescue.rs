//! Saves a result elsewhere when its own place fails, as a recording cannot be made again.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::anyhow;

use super::draft::{Draft, random_letters};
use super::{PRIVATE, reason, walk};

/// `error` is why `path` could not be written. The error that comes back says where the result is.
pub fn rescue(path: &Path, error: io::Error, contents: impl Fn(&mut File) -> io::Result<()>) -> anyhow::Error {
    let name = format!("stackslice-{}-{}", random_letters(), path.file_name().unwrap_or_default().display());
    let save_in = |folder: PathBuf| {
        let mut draft = Draft::new(&walk::open_folder(&folder)?, PRIVATE)?;
        contents(&mut draft.file)?;
        draft.publish(name.as_ref())?;
        io::Result::Ok(folder.join(&name))
    };
    let folders = [std::env::temp_dir(), "/var/tmp".into(), "/tmp".into()];
    let problem = format!("cannot write {}: {}", path.display(), reason(path, &error));
    match folders.into_iter().find_map(|folder| save_in(folder).ok()) {
        Some(saved) => anyhow!("{problem}; the result is saved as {}", saved.display()),
        None => anyhow!(problem),
    }
}
