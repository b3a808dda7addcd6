//! A call through a trait object into a generic function, paced as `pace.h` describes.

use std::hint::black_box;
use std::io::Read;

unsafe extern "C" {
    /// Microseconds of CPU time.
    safe fn clock() -> i64;
}

fn gate(line: &str) {
    if std::env::var_os("PACE_GATED").is_some() {
        println!("{line}");
        let _ = std::io::stdin().read(&mut [0]);
    }
}

#[inline(never)]
fn running(end: &mut Option<i64>) -> bool {
    let end = *end.get_or_insert_with(|| {
        gate("ready");
        clock() + 1000 * std::env::var("PACE_MS").map_or(1000, |text| text.parse().unwrap())
    });
    clock() < end || {
        gate("done");
        false
    }
}

trait Job {
    fn run(&self) -> u32;
}

struct Count;

impl Job for Count {
    #[inline(never)]
    fn run(&self) -> u32 {
        leaf(black_box(0..1_000_000)) + 1
    }
}

#[inline(never)]
fn leaf(turns: impl Iterator<Item = u32>) -> u32 {
    turns.fold(0, |_, turn| black_box(turn))
}

#[inline(never)]
fn outer(job: &dyn Job) -> u32 {
    job.run() + 1
}

#[inline(never)]
fn main() {
    let mut end = None;
    while running(&mut end) {
        black_box(outer(black_box(&Count)));
    }
}
