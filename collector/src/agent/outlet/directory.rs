//! The output directory: one pprof for each interval.

use std::io::Write;
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Result, anyhow};

use super::folder::{Bounds, Folder};
use super::metrics::{Loss, Metrics};
use super::trouble::Trouble;

pub struct Directory {
    folder: Folder,
    metrics: Metrics,
    trouble: Trouble,
}

impl Directory {
    pub fn open(path: &Path, bounds: Bounds, metrics: Metrics) -> Result<Self> {
        let folder = Folder::open(path, ".pb.gz", bounds)
            .map_err(|error| anyhow!("cannot write in {}: {error}; choose another --output-dir", path.display()))?;
        let mut directory = Self { folder, trouble: Trouble::new(metrics.clone()), metrics };
        directory.prune();
        Ok(directory)
    }

    pub fn write(&mut self, start: SystemTime, pprof: &[u8]) {
        let name = self.folder.name(start, None);
        match self.folder.put_displacing(&name, |file| file.write_all(pprof)) {
            Ok(bytes) => {
                self.trouble.clear();
                self.metrics.succeeded(bytes);
            }
            Err(error) => {
                self.trouble
                    .report("disk-error", &format!("cannot write in {}: {error}", self.folder.path().display()));
                self.metrics.dropped(Loss::Disk, 1);
            }
        }
        self.prune();
    }

    fn prune(&mut self) {
        self.folder.prune();
        self.metrics.stored(self.folder.bytes());
    }
}
