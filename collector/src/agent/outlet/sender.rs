//! Empties a spool into its server, pausing longer after each failure.

use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::answer::{Failure, Scope};
use super::metrics::Metrics;
use super::server::Server;
use super::spool::{Spool, Spooled};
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
        let mut failures = 0;
        let mut closed = false;
        loop {
            let Some(spooled) = lock(&self.spool).next() else {
                if closed {
                    return;
                }
                closed = self.news.recv().is_err();
                continue;
            };
            let Some(failure) = self.send(spooled, &mut trouble) else {
                trouble.clear();
                failures = 0;
                continue;
            };
            if closed {
                return;
            }
            // After a refusal too, or a passing fault in the server's settings would turn a whole backlog away.
            closed = self.closes_within(pause(failures, failure.retry_after));
            // A server that only turns some requests away is well, and the others should not wait ever longer.
            let is_well = failure.scope == Scope::Request && !failure.is_retried;
            failures = if is_well { 0 } else { failures.saturating_add(1) };
            if closed && failure.retry_after.is_some() {
                return;
            }
        }
    }

    /// Tries each of an interval's waiting requests, unless the server as a whole fails. Returns the last failure.
    fn send(&self, mut spooled: Spooled, trouble: &mut Trouble) -> Option<Failure> {
        let mut last_failure = None;
        let mut postpone = false;
        for request in spooled.batch.waiting() {
            let body = &spooled.batch.payload.requests[request];
            let Err(failure) = self.server.send(body) else {
                self.metrics.succeeded(body.len() as u64);
                lock(&self.spool).mark_delivered(&mut spooled, request);
                continue;
            };
            let fate = if failure.is_retried { "will retry" } else { "not sent again" };
            trouble.report(&failure.result, &format!("{} ({fate})", failure.message));
            if !failure.is_retried {
                lock(&self.spool).mark_refused(&mut spooled, request);
            }
            postpone |= failure.is_retried && failure.scope == Scope::Request;
            let must_stop = failure.scope == Scope::Server || failure.retry_after.is_some();
            last_failure = Some(failure);
            if must_stop {
                break;
            }
        }
        lock(&self.spool).put_back(spooled, postpone);
        last_failure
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
