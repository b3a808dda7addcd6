//! The text of lines of source. Their paths come from the profiled program, which must not get a secret shown that way.
//!
//! A file that not everyone can read is shown only if the user who ran its code could read it. That user is a sample's
//! `uid` label or, where there is none, the owner of a program that nobody else can run. Whoever owns an input could
//! have written anything into it, and so must be able to read the file too.
//!
//! A file that has changed since its code was built is not shown either, as its lines may have moved.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use foldhash::HashMap;
use smallvec::SmallVec;

use super::permission::{User, open_as};
use crate::binary::{DebugSearch, Files};
use crate::destination::walk::is_trusted;
use crate::event::Waiting;
use crate::import::file_of;
use crate::profile::{FrameKind, Location, Profile, number_label};
use crate::symbol::{SymbolLevel, Symbolizer};

const ENDINGS: &str = "c h cc cpp cxx c++ hh hpp hxx inc inl ipp tcc cu m mm rs go zig swift d nim f f90 s asm \
                       py pyx js mjs cjs ts java kt scala rb";
/// All that is read for one report.
const MAX_BYTES: u64 = 64 << 20;
const MAX_CHARACTERS: usize = 100;
/// How many of the users and of the places that ran one file's code are tried.
const MAX_TRIES: usize = 4;
/// The year 2000. Reproducible builds, such as Nix's, give their files a fixed date before it.
const EARLIEST_BUILD: Duration = Duration::from_secs(946_684_800);

/// Who ran some code. `None` stands for processes whose user is not known.
type Runners = SmallVec<[Option<u32>; 2]>;

/// What the profile tells of one source file.
#[derive(Default)]
struct Uses<'a> {
    runners: Runners,
    /// In native code, and one for each mapping.
    locations: Vec<&'a Location>,
}

pub struct SourceText<'a> {
    profile: &'a Profile,
    uses: HashMap<&'a str, Uses<'a>>,
    /// The other users who own an input.
    authors: Vec<User>,
    /// Each file's text, and where its lines start.
    files: HashMap<String, (String, Vec<u32>)>,
    bytes: u64,
    binaries: Arc<Files>,
    /// The files that are there, but may not be shown.
    pub private: Vec<String>,
    /// The files that are newer than their code.
    pub changed: Vec<String>,
}

impl<'a> SourceText<'a> {
    pub fn new(profile: &'a Profile, input_owners: &BTreeSet<u32>) -> Self {
        Self {
            profile,
            uses: uses(profile),
            authors: input_owners.iter().copied().filter(|&owner| !is_trusted(owner)).map(User::new).collect(),
            files: HashMap::default(),
            bytes: 0,
            binaries: Arc::new(Files::new(DebugSearch::default())),
            private: Vec::new(),
            changed: Vec::new(),
        }
    }

    /// Counted from 1.
    pub fn line(&mut self, path: &str, line: u32) -> Option<String> {
        if !self.files.contains_key(path) {
            let text = self.read(path).unwrap_or_default();
            self.bytes += text.len() as u64;
            let starts = [0].into_iter().chain(text.match_indices('\n').map(|(end, _)| end as u32 + 1)).collect();
            self.files.insert(path.into(), (text, starts));
        }
        let (text, starts) = &self.files[path];
        let start = *starts.get(line.checked_sub(1)? as usize)?;
        let text = text[start as usize..].lines().next()?.trim_start_matches('\u{feff}').trim();
        let mut shown: String = text.chars().take(MAX_CHARACTERS).collect();
        if shown.len() < text.len() {
            shown.push('…');
        }
        Some(shown.replace('\t', " ")).filter(|shown| !shown.is_empty())
    }

    /// Only a regular file whose true name is that of source code.
    fn read(&mut self, path: &str) -> Option<String> {
        let real = fs::canonicalize(path).ok()?;
        let ending = real.extension()?;
        let size = fs::metadata(&real).ok().filter(fs::Metadata::is_file)?.len();
        let is_source = ENDINGS.split(' ').any(|known| ending.eq_ignore_ascii_case(known));
        if !is_source || size > MAX_BYTES.saturating_sub(self.bytes) {
            return None;
        }
        let Some(file) = self.open(path, &real) else {
            self.private.push(path.into());
            return None;
        };
        if self.latest_true_date(path).is_some_and(|latest| modified(&file) > Some(latest)) {
            self.changed.push(path.into());
            return None;
        }
        let mut bytes = Vec::new();
        file.take(size).read_to_end(&mut bytes).ok()?;
        Some(String::from_utf8_lossy(&bytes).into_owned())
    }

    /// When the code of a source file was built or, failing that, when the recording began. Since the Unix epoch.
    fn latest_true_date(&self, path: &str) -> Option<Duration> {
        let built = self.uses.get(path)?.locations.iter().filter_map(|location| self.built(location)).min();
        let Profile { start, duration, .. } = *self.profile;
        match built {
            _ if start.is_zero() => built,
            // The program here may be a later copy of the one that ran.
            Some(built) => Some(built.min(start.saturating_add(duration))),
            None => Some(start),
        }
    }

    fn built(&self, location: &Location) -> Option<Duration> {
        let mapping = &self.profile.mappings[location.mapping? as usize];
        let binary = self.binaries.binary(&file_of(mapping), Waiting::Allowed).ok()?.ok()?;
        modified(&binary.file.elf.contents.file()?.file).filter(|&date| date > EARLIEST_BUILD)
    }

    fn open(&self, path: &str, real: &Path) -> Option<File> {
        if let Some(file) = open_as(&[&User::ANYONE], real) {
            return Some(file);
        }
        let open_for = |uid| {
            let runner = User::new(uid);
            open_as(&Vec::from_iter(self.authors.iter().chain([&runner])), real)
        };
        let uses = self.uses.get(path)?;
        uses.runners.iter().find_map(|&runner| match runner {
            Some(uid) => open_for(uid),
            None => uses.locations.iter().filter_map(|location| self.sole_runner(location, path)).find_map(open_for),
        })
    }

    /// The owner of a location's program, if others cannot get at it, and if it does name `source` there.
    /// The profile's word is not taken for that, as a container can show any file under the program's path.
    fn sole_runner(&self, location: &Location, source: &str) -> Option<u32> {
        let mapping = &self.profile.mappings[location.mapping? as usize];
        let real = fs::canonicalize(&*mapping.path).ok()?;
        let metadata = fs::metadata(&real).ok().filter(fs::Metadata::is_file)?;
        if open_as(&[&User::ANYONE], &real).is_some() {
            return None;
        }
        let binary = self.binaries.binary(&file_of(mapping), Waiting::Allowed).ok()?.ok()?;
        let opened = binary.file.elf.contents.file()?.file.metadata().ok()?;
        let mut symbolizer = Symbolizer::new(self.binaries.clone(), SymbolLevel::Lines);
        let found = symbolizer.user(&binary, &[mapping.offset_of(location.address)]).resolved.pop()?;
        let is_same_file = (opened.dev(), opened.ino()) == (metadata.dev(), metadata.ino());
        (is_same_file && found.frames.iter().any(|frame| *frame.file == *source)).then_some(metadata.uid())
    }
}

fn modified(file: &File) -> Option<Duration> {
    file.metadata().ok()?.modified().ok()?.duration_since(SystemTime::UNIX_EPOCH).ok()
}

fn uses(profile: &Profile) -> HashMap<&str, Uses<'_>> {
    let mut by_stack = vec![Runners::new(); profile.stacks.len() + 1];
    for sample in &profile.samples {
        let uid = number_label(&profile.label_sets[sample.labels as usize], "uid");
        add(&mut by_stack[sample.stack.index()], &[uid.and_then(|uid| uid.try_into().ok())]);
    }
    let mut by_location = vec![Runners::new(); profile.locations.len()];
    for (stack, caller, location) in profile.stacks.nodes().rev() {
        let runners = std::mem::take(&mut by_stack[stack.index()]);
        add(&mut by_stack[caller.index()], &runners);
        add(&mut by_location[location as usize], &runners);
    }
    let mut by_file: HashMap<&str, Uses<'_>> = HashMap::default();
    for (location, runners) in profile.locations.iter().zip(by_location) {
        for line in &location.lines {
            let uses = by_file.entry(&profile.functions[line.function as usize].file).or_default();
            add(&mut uses.runners, &runners);
            let is_new = uses.locations.iter().all(|known| known.mapping != location.mapping);
            if location.kind == FrameKind::Native && is_new && uses.locations.len() < MAX_TRIES {
                uses.locations.push(location);
            }
        }
    }
    by_file
}

fn add(runners: &mut Runners, more: &[Option<u32>]) {
    for runner in more {
        if runners.len() < MAX_TRIES && !runners.contains(runner) {
            runners.push(*runner);
        }
    }
}
