//! Clients that ask the agent for profiles, several at a time, and one that hangs up.

use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Result, ensure};
use stackslice_tests::agent::{Agent, answer};
use stackslice_tests::profile::Profile;

const QUERIES: [&str; 3] = ["seconds=0.5&unit=rebuilt.service", "seconds=1&process=contained", "seconds=3"];

#[derive(Default)]
pub struct Scraped {
    pub good: usize,
    pub bad: Vec<String>,
}

pub fn run(agent: &Agent, done: &AtomicBool) -> Result<Scraped> {
    let ask = |query| agent.ask(&format!("/debug/pprof/profile?{query}"), "");
    let mut scraped = Scraped::default();
    while !done.load(Ordering::Relaxed) {
        let _abandoned = ask("seconds=300")?;
        for (query, asked) in QUERIES.into_iter().zip(QUERIES.map(ask)) {
            let checked = answer(asked?).and_then(|(status, body)| {
                ensure!(status == 200, "{status}: {}", String::from_utf8_lossy(&body));
                ensure!(agent.get("/healthz")?.0 == 200, "the agent is unwell");
                Profile::parse(&body)
            });
            match checked {
                Ok(_) => scraped.good += 1,
                Err(error) => scraped.bad.push(format!("{query}: {error:#}")),
            }
        }
    }
    Ok(scraped)
}
