//! Empties a spool into its server, pausing longer after each failure.

use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::metrics::{Loss, Metrics};
use super::server::{Next, Server};
use super::spool::Spool;
use super::trouble::Trouble;
use crate::mutex::lock;

const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

pub struct Sender {
    pub server: Server,
    pub spool: Arc<Mutex<Spool>>,
    pub metrics: Metrics,
    /// Tells of new requests, and closes when no more will come.
    pub news: Receiver<()>,
}

impl Sender {
    /// Once `news` has closed, ends at the first failure or when nothing is left.
    pub fn run(self) {
        let mut trouble = Trouble::new(self.metrics.clone());
        let (mut failures, mut closed) = (0, false);
        loop {
            let Some(request) = lock(&self.spool).next() else {
                if closed {
                    return;
                }
                closed = self.news.recv().is_err();
                continue;
            };
            let Err(failure) = self.server.send(&request.body) else {
                lock(&self.spool).remove(&request);
                self.metrics.succeeded(request.body.len() as u64);
                trouble.clear();
                failures = 0;
                continue;
            };
            let fate = if failure.next == Next::GiveUp { "dropped" } else { "will retry" };
            trouble.report(&failure.result, &format!("{} ({fate})", failure.message));
            match failure.next {
                Next::Retry => {}
                Next::RetryAfterOthers => lock(&self.spool).postpone(request),
                Next::GiveUp => {
                    lock(&self.spool).remove(&request);
                    self.metrics.dropped(Loss::Refused, 1);
                }
            }
            if closed {
                return;
            }
            // After a refusal too, or a passing fault in the server's settings would cost a whole backlog.
            closed = self.closes_within(pause(failures, failure.retry_after));
            failures = failures.saturating_add(1);
            if closed && failure.retry_after.is_some() {
                return;
            }
        }
    }

    fn closes_within(&self, pause: Duration) -> bool {
        let end = Instant::now() + pause;
        loop {
            if let Err(error) = self.news.recv_timeout(end.saturating_duration_since(Instant::now())) {
                return error == RecvTimeoutError::Disconnected;
            }
        }
    }
}

/// Random in part, so that a fleet does not return all at once.
fn pause(earlier_failures: u32, retry_after: Option<Duration>) -> Duration {
    let half = FIRST_PAUSE.saturating_mul(2u32.saturating_pow(earlier_failures)).min(LONGEST_PAUSE) / 2;
    retry_after.unwrap_or_default().max(half) + half.mul_f64(fastrand::f64())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_double_up_to_a_limit_and_respect_retry_after() {
        fastrand::seed(1);
        let cases = [
            (0, None, 500, 1000),
            (3, None, 4000, 8000),
            (u32::MAX, None, 15_000, 30_000),
            (0, Some(0), 500, 1000),
            (0, Some(90), 90_000, 90_500),
        ];
        for (failures, asked, least, most) in cases {
            let mut pauses = [(); 100].map(|()| pause(failures, asked.map(Duration::from_secs)).as_millis());
            pauses.sort_unstable();
            assert!(least <= pauses[0] && pauses[99] <= most && pauses[99] - pauses[0] > 400, "{pauses:?}");
        }
    }
}
