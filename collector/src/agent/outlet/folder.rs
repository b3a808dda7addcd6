//! A folder of files that appear whole or not at all, bounded in age and size. Other people's files are left alone.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

const PREFIX: &str = "stackslice-";
/// How a time looks in a name, with 0 for any digit.
const STAMP: &str = "00000000T000000.000Z";
/// Always the same name, so that the next start removes what a killed agent left.
const DRAFT: &str = ".stackslice-draft";
/// Files count as whole blocks, which also bounds their number.
const BLOCK: u64 = 4096;
/// For one new file, so that another program that takes all the room does not cost the whole history at once.
const MOST_DISPLACED: usize = 2;
/// A killed agent holds its lock until the kernel has torn it down.
const LOCK_PATIENCE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy)]
pub struct Bounds {
    pub age: Duration,
    pub bytes: u64,
}

/// How many files were deleted for each bound.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Pruned {
    pub for_age: u64,
    pub for_size: u64,
}

pub struct Folder {
    path: PathBuf,
    suffix: &'static str,
    bounds: Bounds,
    /// Names sort by time.
    files: BTreeMap<String, Kept>,
    lock: Option<File>,
}

#[derive(Clone, Copy)]
struct Kept {
    bytes: u64,
    dated: SystemTime,
}

impl Folder {
    /// Fails now if writing would fail later, except on a full disk, which may pass.
    pub fn open(path: &Path, suffix: &'static str, bounds: Bounds) -> io::Result<Self> {
        let mut folder = Self { path: path.into(), suffix, bounds, files: BTreeMap::new(), lock: None };
        match folder.draft().and_then(|_| fs::remove_file(path.join(DRAFT))) {
            Err(error) if !is_disk_full(&error) => Err(error),
            _ => Ok(folder),
        }
    }

    /// The name for a profile that began at `start`, or for one part of it.
    pub fn name(&self, start: SystemTime, part: Option<usize>) -> String {
        let stamp = humantime::format_rfc3339_millis(start).to_string().replace(['-', ':'], "");
        let part = part.map(|part| format!("-{part:04}")).unwrap_or_default();
        format!("{PREFIX}{stamp}{part}{}", self.suffix)
    }

    /// Stores a file whose age counts from `dated`, and returns its size.
    pub fn put(
        &mut self,
        name: &str,
        dated: SystemTime,
        contents: impl FnOnce(&mut File) -> io::Result<()>,
    ) -> io::Result<u64> {
        let mut draft = self.draft()?;
        let written = contents(&mut draft).and_then(|()| {
            draft.set_modified(dated)?;
            // Or a power cut could leave the name on an empty file.
            draft.sync_all()?;
            let bytes = draft.metadata()?.len();
            fs::rename(self.path.join(DRAFT), self.path.join(name)).map(|()| bytes)
        });
        let bytes = written.inspect_err(|_| drop(fs::remove_file(self.path.join(DRAFT))))?;
        self.files.insert(name.into(), Kept { bytes, dated });
        Ok(bytes)
    }

    /// Like [`Self::put`], but on a full disk a few of our oldest files make way.
    pub fn put_displacing(&mut self, name: &str, contents: impl Fn(&mut File) -> io::Result<()>) -> io::Result<u64> {
        let mut displaced = 0;
        loop {
            let outcome = self.put(name, SystemTime::now(), &contents);
            let must_displace = outcome.as_ref().is_err_and(is_disk_full) && displaced < MOST_DISPLACED;
            let Some(oldest) = self.files.keys().next().filter(|_| must_displace).cloned() else { return outcome };
            log::warn!("the disk is full, so {oldest} is deleted early");
            self.remove(&oldest);
            displaced += 1;
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The oldest first.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.files.keys().map(String::as_str)
    }

    pub fn bytes(&self) -> u64 {
        self.files.values().map(|kept| kept.bytes).sum()
    }

    /// Returns whether the file was still ours to remove.
    pub fn remove(&mut self, name: &str) -> bool {
        let was_kept = self.files.remove(name).is_some();
        if was_kept
            && let Err(error) = fs::remove_file(self.path.join(name))
            && error.kind() != ErrorKind::NotFound
        {
            log::warn!("cannot delete {}: {error}", self.path.join(name).display());
        }
        was_kept
    }

    /// The newest file stays whatever its size.
    pub fn prune(&mut self) -> Pruned {
        let (now, mut total, mut pruned, mut doomed) = (SystemTime::now(), 0, Pruned::default(), Vec::new());
        for (name, kept) in self.files.iter().rev() {
            if now.duration_since(kept.dated).is_ok_and(|age| age > self.bounds.age) {
                pruned.for_age += 1;
            } else {
                let is_newest = total == 0;
                total += kept.bytes.max(1).next_multiple_of(BLOCK);
                if is_newest || total <= self.bounds.bytes {
                    continue;
                }
                pruned.for_size += 1;
            }
            doomed.push(name.clone());
        }
        for name in doomed {
            self.remove(&name);
        }
        pruned
    }

    fn draft(&mut self) -> io::Result<File> {
        if self.lock.is_none() || !self.path.exists() {
            self.claim()?;
        }
        let path = self.path.join(DRAFT);
        // A new file, so that a link in its place leads nowhere.
        let _ = fs::remove_file(&path);
        File::create_new(path)
    }

    /// Makes the folder, keeps other agents out of it, and lists what earlier runs left.
    fn claim(&mut self) -> io::Result<()> {
        self.lock = None;
        // Profiles show kernel addresses and what every user runs.
        DirBuilder::new().recursive(true).mode(0o700).create(&self.path)?;
        let (lock, start) = (File::open(&self.path)?, Instant::now());
        // Any other failure is a file system without locks.
        while matches!(lock.try_lock(), Err(TryLockError::WouldBlock)) {
            if start.elapsed() > LOCK_PATIENCE {
                return Err(io::Error::new(ErrorKind::ResourceBusy, "another agent is using it"));
            }
            std::thread::sleep(Duration::from_millis(50));
        }
        let ours = fs::read_dir(&self.path)?.flatten().filter_map(|entry| {
            let name = entry.file_name().into_string().ok().filter(|name| self.is_ours(name))?;
            let metadata = entry.metadata().ok().filter(fs::Metadata::is_file)?;
            Some((name, Kept { bytes: metadata.len(), dated: metadata.modified().ok()? }))
        });
        self.files = ours.collect();
        self.lock = Some(lock);
        Ok(())
    }

    fn is_ours(&self, name: &str) -> bool {
        let Some(middle) = name.strip_prefix(PREFIX).and_then(|rest| rest.strip_suffix(self.suffix)) else {
            return false;
        };
        let shape = middle.replace(|c: char| c.is_ascii_digit(), "0");
        matches!(shape.strip_prefix(STAMP), Some("" | "-0000" | "-00000"))
    }
}

fn is_disk_full(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);

    fn open(path: &Path, blocks: u64) -> io::Result<Folder> {
        Folder::open(path, ".pb.gz", Bounds { age: HOUR, bytes: blocks * BLOCK })
    }

    fn put(folder: &mut Folder, minutes_ago: u32) -> String {
        let time = SystemTime::now() - HOUR / 60 * minutes_ago;
        let name = folder.name(time, None);
        folder.put(&name, time, |file| file.write_all(b"profile")).unwrap();
        name
    }

    fn listing(path: &Path) -> Vec<String> {
        let names = fs::read_dir(path).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
        let mut names: Vec<_> = names.collect();
        names.sort();
        names
    }

    #[test]
    fn a_later_run_prunes_by_age_and_size_and_only_our_own_files() {
        let dir = tempfile::tempdir().unwrap();
        let mut folder = open(dir.path(), 2).unwrap();
        let [_, _, third, fourth] = [90, 30, 20, 10].map(|age| put(&mut folder, age));
        drop(folder);
        let others = ["notes.txt", "stackslice-20200101T000000.000Z-incident.pb.gz", "stackslice-before.pb.gz"];
        for name in others.iter().chain(&[DRAFT]) {
            File::create(dir.path().join(name)).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
        }
        assert_eq!(open(dir.path(), 2).unwrap().prune(), Pruned { for_age: 1, for_size: 1 });
        assert_eq!(listing(dir.path()), [others[0], others[1], &third, &fourth, others[2]]);
    }

    #[test]
    fn a_failed_write_leaves_nothing() {
        let dir = tempfile::tempdir().unwrap();
        let mut folder = open(dir.path(), 2).unwrap();
        let half = |file: &mut File| file.write_all(b"half").and(Err(ErrorKind::StorageFull.into()));
        assert!(folder.put("name", SystemTime::now(), half).is_err());
        assert_eq!((listing(dir.path()).len(), folder.bytes()), (0, 0));
    }

    #[test]
    fn on_a_full_disk_a_few_of_the_oldest_files_make_way() {
        let dir = tempfile::tempdir().unwrap();
        let mut folder = open(dir.path(), 9).unwrap();
        let [first, _, _, fourth] = [4, 3, 2, 1].map(|age| put(&mut folder, age));
        let name = folder.name(SystemTime::now(), None);
        let full_if = |is_full| if is_full { Err(ErrorKind::StorageFull.into()) } else { Ok(()) };
        folder.put_displacing(&name, |_| full_if(dir.path().join(&first).exists())).unwrap();
        assert!(folder.put_displacing("never", |_| full_if(true)).is_err());
        assert_eq!(listing(dir.path()), [fourth, name]);
    }

    #[test]
    fn a_deleted_folder_is_made_again() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("profiles");
        let mut folder = open(&path, 0).unwrap();
        put(&mut folder, 2);
        fs::remove_dir_all(&path).unwrap();
        let name = put(&mut folder, 1);
        assert_eq!((folder.prune(), listing(&path)), (Pruned::default(), vec![name]));
    }

    #[test]
    fn two_agents_cannot_share_a_folder() {
        let dir = tempfile::tempdir().unwrap();
        let _first = open(dir.path(), 1).unwrap();
        assert_eq!(open(dir.path(), 1).err().map(|error| error.kind()), Some(ErrorKind::ResourceBusy));
    }
}
