//! What every HTTP client here shares: its first settings, and heeding a server that asks for a pause.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use ureq::Agent;
use ureq::config::ConfigBuilder;
use ureq::http::{HeaderMap, header};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::AgentScope;

/// A mistaken `Retry-After` must not silence us for good.
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(600);

/// Uses ring for TLS, which builds in a fraction of the time of rustls's default. Callers add their own timeouts.
pub fn client(roots: RootCerts) -> ConfigBuilder<AgentScope> {
    #[expect(deprecated, reason = "ring has no post-quantum key exchange, which is the price of the quick build")]
    let ring = Arc::new(rustls::crypto::ring::default_provider());
    let tls = TlsConfig::builder().root_certs(roots).unversioned_rustls_crypto_provider(ring).build();
    Agent::config_builder().tls_config(tls).user_agent(concat!("stackslice/", env!("CARGO_PKG_VERSION")))
}

/// The header holds either a number of seconds or a date.
pub fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get(header::RETRY_AFTER)?.to_str().ok()?;
    let until = || httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok();
    Some(text.parse().ok().map(Duration::from_secs).or_else(until)?.min(LONGEST_RETRY_AFTER))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_after_is_seconds_or_a_date_within_a_bound() {
        let minutes = |text: &str| {
            let headers = HeaderMap::from_iter([(header::RETRY_AFTER, text.parse().unwrap())]);
            retry_after(&headers).map(|wait| wait.as_secs() / 60)
        };
        let date = httpdate::fmt_http_date(SystemTime::now() + Duration::from_secs(230));
        assert_eq!(["120", &date, "9999999", "soon", "-1"].map(minutes), [Some(2), Some(3), Some(10), None, None]);
    }
}
