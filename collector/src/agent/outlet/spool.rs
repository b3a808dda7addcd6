//! One server's unsent requests. They wait on disk, or in memory while the disk is full.

use std::collections::BTreeMap;
use std::io::{ErrorKind, Write};
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Result, anyhow};

use super::folder::{Bounds, Folder};
use super::metrics::{Loss, Metrics};
use super::trouble::Trouble;

const MEMORY_BYTES: usize = 8 << 20;

pub struct Spool {
    folder: Folder,
    /// By name, with the start of each one's profile.
    in_memory: BTreeMap<String, (SystemTime, Vec<u8>)>,
    max_age: Duration,
    /// The name after which the next request is looked for.
    postponed: Option<String>,
    metrics: Metrics,
    trouble: Trouble,
}

pub struct Request {
    name: String,
    pub body: Vec<u8>,
}

impl Spool {
    pub fn open(path: &Path, bounds: Bounds, metrics: Metrics) -> Result<Self> {
        let folder = Folder::open(path, ".push", bounds)
            .map_err(|error| anyhow!("cannot write in {}: {error}; choose another --spool-dir", path.display()))?;
        let trouble = Trouble::new(metrics.clone());
        Ok(Self { folder, in_memory: BTreeMap::new(), max_age: bounds.age, postponed: None, metrics, trouble })
    }

    /// Adds the requests for a profile that began at `start`.
    pub fn add(&mut self, start: SystemTime, bodies: Vec<Vec<u8>>) {
        for (part, body) in bodies.into_iter().enumerate() {
            let name = self.folder.name(start, Some(part));
            match self.folder.put(&name, start, |file| file.write_all(&body)) {
                Ok(_) => self.trouble.clear(),
                Err(error) => {
                    let path = self.folder.path().display();
                    self.trouble.report("disk-error", &format!("cannot write in {path}: {error}; using memory"));
                    self.in_memory.insert(name, (start, body));
                }
            }
        }
        self.prune();
    }

    /// The oldest request, which stays until it is removed.
    pub fn next(&mut self) -> Option<Request> {
        self.prune();
        loop {
            let names = || self.folder.names().chain(self.in_memory.keys().map(String::as_str));
            let later = names().filter(|&name| Some(name) > self.postponed.as_deref()).min();
            let name = later.or_else(|| names().min())?.to_owned();
            if let Some((_, body)) = self.in_memory.get(&name) {
                return Some(Request { body: body.clone(), name });
            }
            match std::fs::read(self.folder.path().join(&name)) {
                Ok(body) => return Some(Request { name, body }),
                Err(error) => {
                    self.trouble.report("disk-error", &format!("cannot read {name}: {error}"));
                    if error.kind() != ErrorKind::NotFound {
                        // Such as a lack of descriptors, which may pass.
                        self.postponed = Some(name);
                        return None;
                    }
                    self.metrics.dropped(Loss::Disk, 1);
                    self.folder.remove(&name);
                }
            }
        }
    }

    /// Lets the requests after this one go first, lest one that the server cannot digest hold up the rest.
    pub fn postpone(&mut self, request: Request) {
        self.postponed = Some(request.name);
    }

    pub fn remove(&mut self, request: &Request) {
        if self.in_memory.remove(&request.name).is_none() {
            self.folder.remove(&request.name);
        }
        self.prune();
    }

    fn prune(&mut self) {
        let mut pruned = self.folder.prune();
        let is_old = |start: &SystemTime| start.elapsed().is_ok_and(|age| age > self.max_age);
        pruned.for_age += self.in_memory.extract_if(.., |_, (start, _)| is_old(start)).count() as u64;
        let mut in_memory: usize = self.in_memory.values().map(|(_, body)| body.len()).sum();
        while in_memory > MEMORY_BYTES
            && let Some((_, (_, body))) = self.in_memory.pop_first()
        {
            in_memory -= body.len();
            self.metrics.dropped(Loss::Disk, 1);
        }
        for (loss, count, flag) in [(Loss::Expired, pruned.for_age, "age"), (Loss::SpoolFull, pruned.for_size, "size")]
        {
            if count > 0 {
                log::warn!("{}: unsent requests dropped beyond --spool-{flag}: {count}", self.metrics.outlet());
                self.metrics.dropped(loss, count);
            }
        }
        self.metrics.stored(self.folder.bytes() + in_memory as u64);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn open(path: &Path) -> Spool {
        Spool::open(path, Bounds { age: Duration::from_secs(100), bytes: 3 * 4096 }, Metrics::default()).unwrap()
    }

    fn add(spool: &mut Spool, seconds_ago: u64, bodies: &[u8]) {
        spool.add(SystemTime::now() - Duration::from_secs(seconds_ago), bodies.iter().map(|&b| vec![b]).collect());
    }

    fn drain(spool: &mut Spool) -> Vec<u8> {
        std::iter::from_fn(|| spool.next().inspect(|request| spool.remove(request))).map(|sent| sent.body[0]).collect()
    }

    #[test]
    fn the_newest_requests_outlive_a_restart_and_the_rest_are_counted() {
        let dir = tempfile::tempdir().unwrap();
        let mut spool = open(dir.path());
        add(&mut spool, 200, b"a");
        add(&mut spool, 20, b"bc");
        add(&mut spool, 10, b"de");
        assert_eq!([Loss::Expired, Loss::SpoolFull].map(|loss| spool.metrics.count(loss)), [1, 1]);
        drop(spool);
        assert_eq!(drain(&mut open(dir.path())), b"cde");
        assert_eq!(drain(&mut open(dir.path())), b"");
    }

    #[test]
    fn a_postponed_request_goes_last() {
        let dir = tempfile::tempdir().unwrap();
        let mut spool = open(dir.path());
        add(&mut spool, 10, b"abc");
        let first = spool.next().unwrap();
        spool.postpone(first);
        assert_eq!(drain(&mut spool), b"bca");
    }
}
