//! This node's pods, kept up to date from the API server.

mod pod;
#[cfg(test)]
mod tests;
mod watch;

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use foldhash::{HashMap, HashSet};
pub use pod::label_key;
use pod::{Object, Pod};
pub use watch::{Settings, follow};

/// A node runs a few hundred at most, but ended ones stay until they are deleted.
const MAX_PODS: usize = 1 << 14;

pub struct Pods {
    /// The keys of the pods' own labels that samples get.
    chosen: Vec<String>,
    by_uid: Mutex<HashMap<String, Entry>>,
}

struct Entry {
    pod: Arc<Pod>,
    /// It is kept a while longer, for samples that are not labelled yet.
    deleted: Option<Instant>,
}

impl Pods {
    fn lock(&self) -> MutexGuard<'_, HashMap<String, Entry>> {
        crate::mutex::lock(&self.by_uid)
    }

    pub fn get(&self, uid: &str) -> Option<Arc<Pod>> {
        self.lock().get(uid).map(|entry| entry.pod.clone())
    }

    /// Forgets those that were deleted longer ago than `age`.
    pub fn forget(&self, age: Duration) {
        self.lock().retain(|_, entry| entry.deleted.is_none_or(|deleted| deleted.elapsed() < age));
    }

    fn update(&self, object: &Object, deleted: bool) {
        let mut by_uid = self.lock();
        let earlier = by_uid.get(object.uid()).map(|entry| &*entry.pod);
        if earlier.is_some() || by_uid.len() < MAX_PODS {
            let pod = Arc::new(object.digest(&self.chosen, earlier));
            by_uid.insert(object.uid().into(), Entry { pod, deleted: deleted.then(Instant::now) });
        }
    }

    /// Those that a full list lacks were deleted while nobody was watching.
    fn replace(&self, objects: &[Object]) {
        let listed: HashSet<_> = objects.iter().map(Object::uid).collect();
        for (_, entry) in self.lock().iter_mut().filter(|(uid, _)| !listed.contains(uid.as_str())) {
            entry.deleted.get_or_insert_with(Instant::now);
        }
        objects.iter().for_each(|object| self.update(object, false));
    }
}
