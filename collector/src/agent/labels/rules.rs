//! Which samples are wanted, by their labels.

use wildmatch::WildMatch;

use super::{Labels, OF_PROCESS};

/// `KEY=PATTERN`. A label that a sample lacks counts as empty.
#[derive(Clone, Debug)]
pub struct Rule {
    pub key: String,
    pattern: WildMatch,
}

impl Rule {
    pub fn new(key: &str, pattern: &str) -> Self {
        Self { key: key.into(), pattern: WildMatch::new(pattern) }
    }

    pub fn matches(&self, labels: &Labels) -> bool {
        self.pattern.matches(labels.get(&*self.key).map_or("", |value| value))
    }
}

#[derive(Debug, Default)]
pub struct Rules {
    pub include: Vec<Rule>,
    pub exclude: Vec<Rule>,
}

impl Rules {
    pub fn is_empty(&self) -> bool {
        self.include.is_empty() && self.exclude.is_empty()
    }

    pub fn excludes(&self, labels: &Labels) -> bool {
        self.excludes_by(labels, |_| true)
    }

    /// Whether a cgroup's own labels exclude whatever may run in it.
    pub fn excludes_cgroup(&self, labels: &Labels) -> bool {
        self.excludes_by(labels, |key| labels.contains_key(key) || !OF_PROCESS.contains(&key))
    }

    fn excludes_by(&self, labels: &Labels, is_known: impl Fn(&str) -> bool) -> bool {
        let is_left_out = self.include.iter().all(|rule| is_known(&rule.key) && !rule.matches(labels));
        !self.include.is_empty() && is_left_out
            || self.exclude.iter().any(|rule| is_known(&rule.key) && rule.matches(labels))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pairs(text: &str) -> impl Iterator<Item = (&str, &str)> {
        text.split(' ').filter_map(|pair| pair.split_once('='))
    }

    #[test]
    fn a_whole_cgroup_is_excluded_only_if_no_process_in_it_could_be_wanted() {
        for (include, exclude, labels, sample, cgroup) in [
            ("", "", "unit=a", false, false),
            ("unit=a* unit=b", "", "unit=ab", false, false),
            ("unit=a* unit=b", "", "unit=ba", true, true),
            ("unit=a*", "unit=ab", "unit=ab", true, true),
            ("unit=a process=x", "", "unit=b", true, false),
            ("", "pod=", "unit=a", true, true),
            ("", "executable=*", "unit=a", true, false),
            ("service_name=a", "", "service_name=b", true, true),
            ("service_name=a", "", "", true, false),
        ] {
            let parse = |text| pairs(text).map(|(key, pattern)| Rule::new(key, pattern)).collect();
            let rules = Rules { include: parse(include), exclude: parse(exclude) };
            let labels = pairs(labels).map(|(key, value)| (key.into(), value.into())).collect();
            assert_eq!((rules.excludes(&labels), rules.excludes_cgroup(&labels)), (sample, cgroup), "{rules:?}");
        }
    }
}
