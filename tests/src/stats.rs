//! The counts that `--stats` writes.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

#[derive(Clone, Debug)]
pub struct Stats {
    pub taken: u64,
    pub samples: u64,
    pub complete: u64,
    pub guessed: u64,
    pub incomplete: BTreeMap<String, u64>,
    pub lost: BTreeMap<String, u64>,
    pub stack_bytes: u64,
    /// The whole document, for its other fields.
    pub json: Value,
}

impl Stats {
    /// Reads the counts, and checks that they add up.
    pub fn parse(text: &[u8]) -> Result<Self> {
        let json: Value = serde_json::from_slice(text)?;
        let count = |key: &str| json[key].as_u64().with_context(|| format!("no count {key} in {json}"));
        let table = |key: &str| serde_json::from_value(json[key].clone()).with_context(|| format!("{key} in {json}"));
        let stats = Self {
            taken: count("taken")?,
            samples: count("samples")?,
            complete: count("complete")?,
            guessed: count("guessed")?,
            incomplete: table("incomplete")?,
            lost: table("lost")?,
            stack_bytes: count("stack_bytes")?,
            json: json.clone(),
        };
        ensure!(stats.taken == stats.samples + stats.total_lost(), "taken is not samples plus lost: {json}");
        let ended = stats.complete + stats.guessed + stats.incomplete.values().sum::<u64>();
        ensure!(stats.samples == ended, "the end reasons do not add up to the samples: {json}");
        Ok(stats)
    }

    pub fn total_lost(&self) -> u64 {
        self.lost.values().sum()
    }
}
