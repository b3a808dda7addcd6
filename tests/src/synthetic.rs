//! Inputs of any size for `report`, made without running anything.

use std::fmt::Write;

/// Distinct stacks of 8 to 39 frames, over a tenth as many functions.
pub fn folded_stacks(count: u64) -> String {
    let mut text = String::new();
    for stack in 0..count {
        // Neighbours share their outer frames.
        for depth in 0..8 + scramble(stack) % 32 {
            let function = scramble(stack >> 16u64.saturating_sub(depth) << 8 | depth) % (count / 10 + 1);
            write!(text, "module::function_{function};").expect("a string takes any text");
        }
        writeln!(text, "leaf {}", 1 + stack % 7).expect("a string takes any text");
    }
    text
}

pub fn scramble(number: u64) -> u64 {
    let mixed = number.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (mixed ^ mixed >> 32).wrapping_mul(0xd6e8_feb8_6659_fd93) >> 32
}

const ATTRIBUTE: u64 = 64;
const USER_CONTEXT: u64 = -512i64 as u64;

/// perf.data in the form of a pipe, of `cpu-clock` with call chains. Its records have no times, so keep their order.
pub struct PerfPipe(pub Vec<u8>);

impl Default for PerfPipe {
    fn default() -> Self {
        const IP_TID_AND_CHAIN: u64 = 0x23;
        let mut pipe = Self([*b"PERFILE2", 16u64.to_le_bytes()].concat());
        pipe.record(ATTRIBUTE, &[pair(1, 64), 0, 1_000_000, IP_TID_AND_CHAIN, 0, 0, 0, 0, 1]);
        pipe
    }
}

impl PerfPipe {
    /// As from `perf record --off-cpu`. It takes nothing but [`Self::wait`].
    pub fn of_waits() -> Self {
        const BPF_OUTPUT: u64 = 10;
        const IP_TID_TIME_CHAIN_AND_PERIOD: u64 = 0x127;
        const SAMPLE_ID_ALL: u64 = 1 << 18;
        const EVENT_UPDATE: u64 = 78;
        const NAME: u64 = 2;
        let mut pipe = Self([*b"PERFILE2", 16u64.to_le_bytes()].concat());
        pipe.record(ATTRIBUTE, &[pair(1, 64), BPF_OUTPUT, 1, IP_TID_TIME_CHAIN_AND_PERIOD, 0, SAMPLE_ID_ALL, 0, 0, 1]);
        let name = [*b"offcpu-t", *b"ime\0\0\0\0\0"].map(u64::from_le_bytes);
        pipe.record(EVENT_UPDATE, &[NAME, 1, name[0], name[1]]);
        pipe
    }

    /// Without an end, it is a sum of waits.
    pub fn wait(&mut self, pid: u32, end: Option<u64>, length: u64) {
        const CODE: u64 = 0x1000;
        self.record(9, &[CODE, pair(pid, pid), end.unwrap_or(u64::MAX << 32), length, 2, USER_CONTEXT, CODE]);
    }

    /// Maps a page of a file that does not exist, and gives its address.
    pub fn map(&mut self, pid: u32, page: u64) -> u64 {
        self.map_file(pid, page, *b"/no/lib\0")
    }

    /// The same, with a `path` that ends in a NUL.
    pub fn map_file(&mut self, pid: u32, page: u64, path: [u8; 8]) -> u64 {
        let start = (page + 1) << 16;
        self.record(1, &[pair(pid, pid), start, 4096, 0, u64::from_le_bytes(path)]);
        start
    }

    pub fn fork(&mut self, parent: u32, child: u32) {
        self.record(7, &[pair(child, parent), pair(child, parent), 1]);
    }

    /// The innermost address comes first.
    pub fn sample(&mut self, pid: u32, chain: &[u64]) {
        self.record(9, &[&[chain[0], pair(pid, pid), chain.len() as u64 + 1, USER_CONTEXT], chain].concat());
    }

    /// Reports that the kernel dropped this many samples.
    pub fn lose(&mut self, count: u64) {
        self.record(2, &[1, count]);
    }

    fn record(&mut self, kind: u64, body: &[u64]) {
        const USER: u64 = 2;
        let header = kind | USER << 32 | (8 + size_of_val(body) as u64) << 48;
        self.0.extend([header].iter().chain(body).flat_map(|word| word.to_le_bytes()));
    }
}

fn pair(first: u32, second: u32) -> u64 {
    u64::from(first) | u64::from(second) << 32
}
