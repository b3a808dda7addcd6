//! Keeps text from profiled processes from acting on a terminal or on a line-based format.

use std::borrow::Cow;

/// The unit of weights that came with decimals and without a unit.
pub const BILLIONTHS: &str = "billionths";
pub const BILLION: u128 = 1_000_000_000;

/// `text` with control characters, line separators and changes of writing direction spelled out,
/// as in `\n` or `\u{1b}`.
pub fn printable(text: &str) -> Cow<'_, str> {
    if !text.contains(is_active) {
        return Cow::Borrowed(text);
    }
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        if is_active(character) {
            escaped.extend(character.escape_default());
        } else {
            escaped.push(character);
        }
    }
    Cow::Owned(escaped)
}

/// A weight in its unit, as people read it.
pub fn amount(value: u128, unit: &str) -> String {
    match (unit, value) {
        ("nanoseconds", 1_000_000_000..) => format!("{:.2} s", value as f64 / 1e9),
        ("nanoseconds", 1_000_000..) => format!("{:.1} ms", value as f64 / 1e6),
        ("nanoseconds", 1..) => format!("{:.1} µs", value as f64 / 1e3),
        ("nanoseconds" | "count" | "", _) => value.to_string(),
        (BILLIONTHS, _) => decimal(value),
        _ => format!("{value} {}", printable(unit)),
    }
}

/// With as many decimals as it has.
pub fn decimal(billionths: u128) -> String {
    let padded = format!("{}.{:09}", billionths / BILLION, billionths % BILLION);
    padded.trim_end_matches('0').trim_end_matches('.').into()
}

/// XML forbids the last two.
fn is_active(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{fffe}' | '\u{ffff}')
}

#[cfg(test)]
mod tests {
    use super::printable;

    #[test]
    fn what_would_act_on_a_terminal_is_spelled_out() {
        assert_eq!(printable("a\x1b[2J\n\u{9b}\u{202e}"), r"a\u{1b}[2J\n\u{9b}\u{202e}");
    }

    #[test]
    fn ordinary_names_stay_as_they_are() {
        let name = "größe<'a, \"名\">::operator\\()";
        assert_eq!(printable(name), name);
    }
}
