// Prints the programs that ran in a capture or a perf.data file, its deepest stack and its hottest functions.

use stackslice::{EventKind, Recording};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let recording = Recording::open(std::env::args_os().nth(1).ok_or("pass a capture or a perf.data file")?)?;

    let mut deepest = Vec::new();
    for event in recording.events() {
        match event?.kind {
            EventKind::Comm { name, is_exec: true, .. } => println!("ran {name:?}"),
            EventKind::Sample { stack, .. } if stack.frames().count() > deepest.len() => {
                deepest = stack.frames().map(|frame| frame.function.clone()).collect();
            }
            _ => {}
        }
    }
    println!("deepest stack: {deepest:?}");

    let profile = recording.profile()?;
    for function in profile.top().iter().take(5) {
        println!("{:>12} {} in {:?}", function.own, profile.column().unit, function.name);
    }
    Ok(())
}
