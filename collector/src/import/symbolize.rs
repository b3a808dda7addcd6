//! Names the frames of a profile that was written without symbols, or without the debug files that the user now gives.

use foldhash::HashMap;

use crate::address::FileOffset;
use crate::aggregate::Blame;
use crate::binary::Files;
use crate::event::{BuildId, MappedFile, Waiting};
use crate::profile::{FrameKind, Function, FunctionId, Line, Location, Mapping, Profile, ProgramLayout};
use crate::symbol::{FileSymbols, SourceFrame, Symbolizer};

/// Returns how many locations there were to name, and the files in which some stay unnamed.
pub fn symbolize(profile: &mut Profile, files: &Files, symbolizer: &mut Symbolizer) -> (u64, Vec<Blame>) {
    let mut wanted: Vec<Vec<(FileOffset, usize)>> = vec![Vec::new(); profile.mappings.len()];
    let has_new_files = !files.search().directories.is_empty() || files.search().symfs.is_some();
    for (id, location) in profile.locations.iter().enumerate() {
        if let (Some(index), FrameKind::Native) = (location.mapping, location.kind)
            && (location.lines.is_empty() || has_new_files && has_placeholder(profile, location))
        {
            let mapping = &profile.mappings[index as usize];
            wanted[index as usize].push((mapping.offset_of(location.address), id));
        }
    }
    let total = wanted.iter().map(|places| places.len() as u64).sum();
    let (mut functions, mut blame) = (HashMap::default(), Vec::new());
    for (mapping, places) in profile.mappings.iter_mut().zip(wanted).filter(|(_, places)| !places.is_empty()) {
        let mut offsets: Vec<_> = places.iter().map(|&(offset, _)| offset).collect();
        offsets.sort_unstable();
        offsets.dedup();
        let Ok(binary) = files.binary(&file_of(mapping), Waiting::Allowed) else { continue };
        let symbols = match binary {
            Ok(binary) => symbolizer.user(&binary, &offsets),
            Err(unusable) => FileSymbols { advice: Some(unusable.to_string()), ..FileSymbols::default() },
        };
        let mut unnamed_frames = 0;
        for (offset, id) in places {
            let resolved = symbols.resolved.get(offsets.partition_point(|&other| other < offset));
            let resolved = resolved.cloned().unwrap_or_default();
            unnamed_frames += u64::from(!resolved.named);
            if !resolved.named && !profile.locations[id].lines.is_empty() {
                continue;
            }
            profile.locations[id].lines.clear();
            for SourceFrame { name, system_name, file, line } in resolved.frames {
                let function = *functions.entry(Function { name, system_name, file }).or_insert_with_key(|function| {
                    profile.functions.push(function.clone());
                    profile.functions.len() as FunctionId - 1
                });
                profile.locations[id].lines.push(Line { function, line });
            }
        }
        mapping.has_functions = unnamed_frames == 0;
        mapping.has_lines |= symbols.has_lines;
        if unnamed_frames > 0 {
            blame.push(Blame { path: mapping.path.clone(), cut_stacks: 0, unnamed_frames, advice: symbols.advice });
        }
    }
    (total, blame)
}

/// Whether its function is called `file+0xOFFSET`, and the file can be known again.
fn has_placeholder(profile: &Profile, location: &Location) -> bool {
    let (Some(mapping), Some(line)) = (location.mapping, location.lines.last()) else { return false };
    let Mapping { path, build_id, .. } = &profile.mappings[mapping as usize];
    let file = profile.functions[line.function as usize].name.rsplit_once("+0x").map(|(file, _)| file);
    !build_id.is_empty() && file == path.rsplit('/').next()
}

/// Finds out where the main program's code was linked, which a profile's file does not say.
pub fn locate_program(profile: &mut Profile, files: &Files) -> Option<()> {
    let mapping = profile.mappings.first_mut()?;
    let address = profile.locations.iter().find(|location| location.mapping == Some(0))?.address;
    let offset = mapping.offset_of(address);
    let binary = files.binary(&file_of(mapping), Waiting::Allowed).ok()?.ok()?;
    mapping.program = ProgramLayout::new(&binary, FileOffset(mapping.file_offset), offset);
    Some(())
}

pub fn file_of(mapping: &Mapping) -> MappedFile {
    MappedFile { path: (*mapping.path).into(), build_id: build_id(&mapping.build_id), ..MappedFile::default() }
}

/// An id that is not hexadecimal is kept as it is, and so matches no file.
fn build_id(text: &str) -> Option<BuildId> {
    let byte = |at| u8::from_str_radix(text.get(at..at + 2)?, 16).ok();
    let bytes: Option<_> = (0..text.len()).step_by(2).map(byte).collect();
    (!text.is_empty()).then(|| BuildId(bytes.unwrap_or_else(|| text.as_bytes().into())))
}
