//! Tells a change in a function's samples from what chance would give.

use std::f64::consts::PI;

/// The chance that a comparison of two runs of one program finds any change at all.
const FALSE_ALARMS: f64 = 0.01;

/// How many independent samples of equal weight stand behind a function, and behind what it is measured against.
/// Each pair is before and after.
#[derive(Clone, Copy)]
pub struct Counts {
    pub part: [f64; 2],
    pub rest: [f64; 2],
}

impl Counts {
    /// The change in standard deviations; positive if the part grew. This is the signed root of the G statistic,
    /// which unlike a difference of proportions stays near normal for small counts and for profiles of unequal size.
    pub fn score(&self) -> f64 {
        let Self { part, rest } = *self;
        let all: f64 = part.iter().chain(&rest).sum();
        let term = |row: [f64; 2], side: usize| {
            let expected = (row[0] + row[1]) * (part[side] + rest[side]) / all;
            if row[side] > 0.0 { row[side] * (row[side] / expected).ln() } else { 0.0 }
        };
        let g = 2.0 * (term(part, 0) + term(part, 1) + term(rest, 0) + term(rest, 1));
        g.max(0.0).sqrt().copysign(part[1] * rest[0] - part[0] * rest[1])
    }

    /// The standard error of the logarithm of the part's growth. It is infinite if a count is zero.
    pub fn error(&self) -> f64 {
        self.part.iter().chain(&self.rest).map(|count| count.recip()).sum::<f64>().sqrt()
    }
}

/// The score, either way, that chance alone gives any of this many tests only [`FALSE_ALARMS`] of the time.
/// Bonferroni's bound holds however the tests depend on each other, as those of a caller and its callee do.
pub fn threshold(tests: usize) -> f64 {
    let chance = FALSE_ALARMS / tests.max(1) as f64;
    // Both normal tails beyond z hold a little less than 2 φ(z) / z. This solves that for z.
    (0..8).fold(3.0, |z: f64, _| (2.0 * ((2.0 / PI).sqrt() / (chance * z)).ln()).sqrt())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn thresholds_are_just_above_the_normal_quantiles() {
        for (tests, quantile) in [(1, 2.5758), (10, 3.2905), (10_000, 4.8916)] {
            assert!((quantile..quantile + 0.05).contains(&threshold(tests)), "{tests}: {}", threshold(tests));
        }
    }

    #[test]
    fn the_score_is_the_root_of_g() {
        // G = 2 (10 ln(10/20) + 30 ln(30/20) + 90 ln(90/80) + 70 ln(70/80))
        let score = Counts { part: [10.0, 30.0], rest: [90.0, 70.0] }.score();
        assert!((score * score - 12.9715).abs() < 1e-3 && score > 0.0, "{score}");
        assert_eq!(Counts { part: [30.0, 10.0], rest: [70.0, 90.0] }.score().round(), -4.0);
        assert_eq!(Counts { part: [5.0, 9.0], rest: [0.0, 0.0] }.score().abs().round(), 0.0);
    }
}
