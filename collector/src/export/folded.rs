//! Folded stacks: `process;outer;inner COUNT`, merged and sorted without holding the lines.

use std::io::{self, Write};

use foldhash::HashMap;

use crate::profile::{FrameKind, FrameNames, NameId, Profile, StackId, StackTree, Translation, text_label};
use crate::text::printable;

pub fn write(profile: &Profile, out: &mut impl Write) -> io::Result<()> {
    let mut names = FrameNames::new(profile, |name, location| match location.kind {
        FrameKind::Kernel => spell(name) + "_[k]",
        _ => spell(name),
    });
    let (tree, counts) = fold(profile, &mut names);

    // A frame either ends a line or leads on to its callees. The two are sorted apart, since a
    // sibling's line can fall between them: `f 1`, `f2 1`, `f;g 1`.
    let mut pieces = Vec::new();
    for (stack, caller, name) in tree.nodes() {
        pieces.push(Piece { caller, name, ending: ";".into(), callees: Some(stack) });
        if let Some(count) = counts.get(&stack) {
            pieces.push(Piece { caller, name, ending: format!(" {count}\n"), callees: None });
        }
    }
    let bytes = |piece: &Piece| [names.text(piece.name), &piece.ending].concat();
    pieces.sort_unstable_by_key(|piece| piece.caller);
    for siblings in pieces.chunk_by_mut(|a, b| a.caller == b.caller) {
        siblings.sort_by_cached_key(bytes);
    }
    let under = |caller: StackId| {
        let first = pieces.partition_point(|piece| piece.caller < caller);
        pieces[first..].iter().take_while(move |piece| piece.caller == caller)
    };

    let mut line = String::new();
    let mut open = vec![(under(StackId::EMPTY), 0)];
    while let Some((siblings, prefix)) = open.last_mut() {
        let Some(piece) = siblings.next() else {
            open.pop();
            continue;
        };
        line.truncate(*prefix);
        line.extend([names.text(piece.name), &piece.ending]);
        match piece.callees {
            Some(stack) => open.push((under(stack), line.len())),
            None => out.write_all(line.as_bytes())?,
        }
    }
    Ok(())
}

struct Piece {
    caller: StackId,
    name: NameId,
    ending: String,
    callees: Option<StackId>,
}

/// The samples as a tree of names, and the count of each stack in it that has one.
fn fold(profile: &Profile, names: &mut FrameNames) -> (StackTree, HashMap<StackId, u128>) {
    let processes: Vec<_> = (profile.label_sets.iter())
        .map(|labels| text_label(labels, "process").map(|name| names.add(spell(name))))
        .collect();
    let no_frames = names.add("[no frames]".into());
    let column = counted_column(profile);

    let mut tree = StackTree::default();
    let mut counts = HashMap::default();
    let mut translation = Translation::new(&profile.stacks);
    for sample in profile.samples.iter().filter(|sample| sample.values[profile.default_sample_type] > 0) {
        let root = match processes[sample.labels as usize] {
            Some(process) => tree.push(StackId::EMPTY, process),
            None if sample.stack == StackId::EMPTY => tree.push(StackId::EMPTY, no_frames),
            None => StackId::EMPTY,
        };
        let named = translation.of(sample.stack, root.index(), root, |caller, location| {
            names.at(location).iter().fold(caller, |caller, &name| tree.push(caller, name))
        });
        *counts.entry(named).or_default() += u128::from(sample.values[column]);
    }
    (tree, counts)
}

/// CPU time is sampled evenly, so its samples are counted. Those of other events may differ widely in weight.
fn counted_column(profile: &Profile) -> usize {
    let name = |column: usize| &*profile.sample_types[column].name;
    if (name(0), name(profile.default_sample_type)) == ("samples", "cpu") { 0 } else { profile.default_sample_type }
}

fn spell(name: &str) -> String {
    let name = printable(name).replace(';', ":");
    // A process may name itself so that its lines would be taken for comments.
    match name.trim_start_matches(|first: char| first.is_whitespace() || first == '\u{feff}').split(' ').next() {
        Some("#") => name.replacen('#', "\\#", 1),
        _ => name,
    }
}
