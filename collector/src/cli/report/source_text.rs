//! The text of lines of source. Their paths come from the profiled program, which must not get a secret shown that way.
//!
//! A file that not everyone can read has a line shown only if a user who ran that line could read the file. That user
//! is a sample's `uid` label or, where there is none, the owner of a program that nobody else can run. Whoever owns an
//! input could have written anything into it, and so must be able to read the file too.
//!
//! A file that has changed since its code was built is not shown either, as its lines may have moved.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use foldhash::HashMap;
use smallvec::SmallVec;

use crate::binary::{DebugSearch, Files};
use crate::destination::walk::is_trusted;
use crate::event::Waiting;
use crate::import::file_of;
use crate::permission::{User, open_as};
use crate::profile::{FrameKind, Location, Profile, number_label};
use crate::symbol::{SymbolLevel, Symbolizer};

const ENDINGS: &str = "c h cc cpp cxx c++ hh hpp hxx inc inl ipp tcc cu m mm rs go zig swift d nim f f90 s asm \
                       py pyx js mjs cjs ts java kt scala rb";
/// All that is read for one report.
const MAX_BYTES: u64 = 64 << 20;
const MAX_CHARACTERS: usize = 100;
/// How many of the users and of the places that ran one line's code are tried.
const MAX_TRIES: usize = 4;
/// The year 2000. Reproducible builds, such as Nix's, give their files a fixed date before it.
const EARLIEST_BUILD: Duration = Duration::from_secs(946_684_800);

/// Who ran some code. `None` stands for processes whose user is not known.
type Runners = SmallVec<[Option<u32>; 2]>;

/// What the profile tells of one line of source.
#[derive(Default)]
struct Uses<'a> {
    runners: Runners,
    /// In native code, and one for each mapping.
    locations: Vec<&'a Location>,
}

enum Outcome {
    /// A file's text, and where its lines start.
    Text(String, Vec<u32>),
    Forbidden,
    /// It is missing, is no source file or has changed.
    Useless,
}

pub struct SourceText<'a> {
    profile: &'a Profile,
    /// By file and line.
    uses: HashMap<&'a str, HashMap<u32, Uses<'a>>>,
    /// The other users who own an input.
    authors: Vec<User>,
    /// By path and by the user who read it, if not anyone can.
    files: HashMap<(String, Option<u32>), Outcome>,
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
        let mut reader = None;
        if !self.may_read(path, None) {
            reader = self.runners(path, line).into_iter().find(|&uid| self.may_read(path, Some(uid)));
            if reader.is_none() && !self.private.iter().any(|known| known == path) {
                self.private.push(path.into());
            }
        }
        let Outcome::Text(text, starts) = &self.files[&(path.into(), reader)] else { return None };
        let start = *starts.get(line.checked_sub(1)? as usize)?;
        let text = text[start as usize..].lines().next()?.trim_start_matches('\u{feff}').trim();
        let mut shown: String = text.chars().take(MAX_CHARACTERS).collect();
        if shown.len() < text.len() {
            shown.push('…');
        }
        Some(shown.replace('\t', " ")).filter(|shown| !shown.is_empty())
    }

    /// Reads the file as that user, or as anyone, unless that has been tried.
    fn may_read(&mut self, path: &str, reader: Option<u32>) -> bool {
        let key = (path.into(), reader);
        if !self.files.contains_key(&key) {
            let outcome = self.read(path, reader).unwrap_or(Outcome::Useless);
            self.files.insert(key.clone(), outcome);
        }
        !matches!(self.files[&key], Outcome::Forbidden)
    }

    /// Only a regular file whose true name is that of source code.
    fn read(&mut self, path: &str, reader: Option<u32>) -> Option<Outcome> {
        let real = fs::canonicalize(path).ok()?;
        let ending = real.extension()?;
        let size = fs::metadata(&real).ok().filter(fs::Metadata::is_file)?.len();
        let is_source = ENDINGS.split(' ').any(|known| ending.eq_ignore_ascii_case(known));
        if !is_source || size > MAX_BYTES.saturating_sub(self.bytes) {
            return None;
        }
        let opened = match reader.map(User::new) {
            Some(reader) => open_as(&Vec::from_iter(self.authors.iter().chain([&reader])), &real),
            None => open_as(&[&User::ANYONE], &real),
        };
        let Some(file) = opened else { return Some(Outcome::Forbidden) };
        if self.latest_true_date(path).is_some_and(|latest| modified(&file) > Some(latest)) {
            if !self.changed.iter().any(|known| known == path) {
                self.changed.push(path.into());
            }
            return None;
        }
        let mut bytes = Vec::new();
        file.take(size).read_to_end(&mut bytes).ok()?;
        let text = String::from_utf8_lossy(&bytes).into_owned();
        self.bytes += text.len() as u64;
        let starts = [0].into_iter().chain(text.match_indices('\n').map(|(end, _)| end as u32 + 1)).collect();
        Some(Outcome::Text(text, starts))
    }

    /// When the code of a source file was built or, failing that, when the recording began. Since the Unix epoch.
    fn latest_true_date(&self, path: &str) -> Option<Duration> {
        let locations = self.uses.get(path)?.values().flat_map(|uses| &uses.locations);
        let by_mapping: HashMap<_, _> = locations.map(|location| (location.mapping, location)).collect();
        let built = by_mapping.values().filter_map(|location| self.built(location)).min();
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

    /// The users who ran a line.
    fn runners(&self, path: &str, line: u32) -> Vec<u32> {
        let Some(uses) = self.uses.get(path).and_then(|lines| lines.get(&line)) else { return Vec::new() };
        let mut runners: Vec<_> = uses.runners.iter().flatten().copied().collect();
        let is_any_unknown = uses.runners.contains(&None);
        // The uids of a recording from another machine mean nothing here, but one's own program is still one's own.
        let reporter = Some(rustix::process::geteuid().as_raw()).filter(|&uid| uid != 0 && !runners.contains(&uid));
        if is_any_unknown || reporter.is_some() {
            let owners = uses.locations.iter().filter_map(|location| self.sole_runner(location, path, line));
            runners.extend(owners.filter(|&owner| is_any_unknown || Some(owner) == reporter));
        }
        runners
    }

    /// The owner of a location's program, if others cannot get at it, and if it does name that line there.
    /// The profile's word is not taken for that, as a container can show any file under the program's path.
    fn sole_runner(&self, location: &Location, source: &str, line: u32) -> Option<u32> {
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
        let names_it = found.frames.iter().any(|frame| *frame.file == *source && frame.line == line);
        (is_same_file && names_it).then_some(metadata.uid())
    }
}

fn modified(file: &File) -> Option<Duration> {
    file.metadata().ok()?.modified().ok()?.duration_since(SystemTime::UNIX_EPOCH).ok()
}

fn uses(profile: &Profile) -> HashMap<&str, HashMap<u32, Uses<'_>>> {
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
    let mut by_file: HashMap<&str, HashMap<u32, Uses<'_>>> = HashMap::default();
    for (location, runners) in profile.locations.iter().zip(by_location) {
        for line in &location.lines {
            let file = &profile.functions[line.function as usize].file;
            let uses = by_file.entry(file).or_default().entry(line.line).or_default();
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
