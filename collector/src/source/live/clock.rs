//! The clock that samples one CPU, made so that periodic work cannot keep step with it.
//!
//! A perf timer has a fixed period, which only a system call can change. So a clock is two timers with unrelated
//! periods, whose rates add up to the one that was asked for, and every sample stands for the same time. The periods
//! are drawn at random, and drawn again after a few hundred samples, so work that happens to fit one does not for long.

use std::ops::Range;
use std::time::Duration;

use super::LiveError;
use super::perf::PerfEvent;

/// The slower timer's period, as a multiple of the clock's. The faster one's is then 1.56 to 1.83 times the clock's.
/// Neither comes near a whole number, because work is most likely to repeat at the round rate that was asked for.
const SLOWER_TIMER: Range<f64> = 2.2..2.8;
/// How many of the clock's periods pass between two draws.
const PERIODS_PER_DRAW: Range<u64> = 100..300;
/// A draw interrupts its CPU, so a clock with a shorter period than this gets no more draws for it. In nanoseconds.
const SHORTEST_PACING_PERIOD: u64 = 1_000_000;

pub struct Clock {
    timers: [PerfEvent; 2],
    /// The nanoseconds that each sample stands for.
    period: u64,
    /// How long the timers had run at the last draw.
    drawn_at: u64,
}

impl Clock {
    /// `open` makes a `cpu-clock` event with the period that it is given.
    pub fn open(period: u64, open: impl Fn(u64) -> Result<PerfEvent, LiveError>) -> Result<Self, LiveError> {
        let [faster, slower] = timer_periods(period, usual_run(period), fastrand::f64());
        Ok(Self { timers: [open(faster)?, open(slower)?], period, drawn_at: 0 })
    }

    pub fn timers(&self) -> &[PerfEvent] {
        &self.timers
    }

    /// Gives the timers new periods, if they have run for long enough.
    ///
    /// A cgroup's timers run only while it does, and a new period makes a timer start over. If draws went by the time
    /// of day, a cgroup that does little would never be sampled.
    pub fn vary(&mut self) -> Result<(), LiveError> {
        let now = self.timers[0].count()?;
        let run = now.saturating_sub(self.drawn_at);
        if run < PERIODS_PER_DRAW.start * self.period {
            return Ok(());
        }
        self.drawn_at = now;
        for (timer, period) in self.timers.iter().zip(timer_periods(self.period, run, fastrand::f64())) {
            timer.set_period(period)?;
        }
        Ok(())
    }
}

/// How long to wait before the next draw.
///
/// No sample comes just after a draw. So its moment must be random, and never follow from what the target does.
pub fn pause(period: u64) -> Duration {
    let period = period.max(SHORTEST_PACING_PERIOD);
    Duration::from_nanos(fastrand::u64(PERIODS_PER_DRAW.start * period..PERIODS_PER_DRAW.end * period))
}

fn usual_run(period: u64) -> u64 {
    PERIODS_PER_DRAW.start.midpoint(PERIODS_PER_DRAW.end) * period.max(SHORTEST_PACING_PERIOD)
}

/// The periods of two timers that are expected to run for `run` nanoseconds. `chance` is from 0 to 1.
fn timer_periods(period: u64, run: u64, chance: f64) -> [u64; 2] {
    // At the next draw, the kernel forgets how far each timer had got. That costs each half a sample on average.
    let rate = 1.0 / period as f64 + 1.0 / run as f64;
    let slower_rate = rate / (SLOWER_TIMER.start + chance * (SLOWER_TIMER.end - SLOWER_TIMER.start));
    [rate - slower_rate, slower_rate].map(|rate| rate.recip().round() as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The times of the samples from so many draws, if timers behave as the kernel's do, and the time at the end.
    fn sample_times(period: u64, draws: usize) -> (Vec<u64>, u64) {
        fastrand::seed(1);
        let (mut times, mut now, mut run) = (Vec::new(), 0, usual_run(period));
        for _ in 0..draws {
            let timers = timer_periods(period, run, fastrand::f64());
            run = pause(period).as_nanos() as u64;
            for timer in timers {
                times.extend((now + timer..now + run).step_by(timer as usize));
            }
            now += run;
        }
        (times, now)
    }

    #[test]
    fn samples_times_the_period_is_the_time_that_has_passed() {
        for rate in [1, 19, 100, 999, 20_000] {
            let period = 1_000_000_000 / rate;
            let (times, end) = sample_times(period, 200);
            let ratio = (times.len() as u64 * period) as f64 / end as f64;
            assert!((ratio - 1.0).abs() < 0.002, "{ratio} at {rate} Hz");
        }
    }

    #[test]
    fn each_half_of_a_cycle_of_any_length_gets_half_of_the_samples() {
        const PERIOD: u64 = 10_000_000;
        let (times, _) = sample_times(PERIOD, 200);
        for cycle in (1..=400).map(|step| PERIOD * step / 20) {
            let share = times.iter().filter(|&time| time % cycle < cycle / 2).count() as f64 / times.len() as f64;
            assert!((share - 0.5).abs() < 0.025, "{share} in a cycle of {cycle} ns");
        }
    }
}
