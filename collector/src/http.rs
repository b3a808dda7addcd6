//! The settings that every HTTP client here starts from.

use std::sync::Arc;

use ureq::Agent;
use ureq::config::ConfigBuilder;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::AgentScope;

/// Uses ring for TLS, which builds in a fraction of the time of rustls's default. Callers add their own timeouts.
pub fn client(roots: RootCerts) -> ConfigBuilder<AgentScope> {
    #[expect(deprecated, reason = "ring has no post-quantum key exchange, which is the price of the quick build")]
    let ring = Arc::new(rustls::crypto::ring::default_provider());
    let tls = TlsConfig::builder().root_certs(roots).unversioned_rustls_crypto_provider(ring).build();
    Agent::config_builder().tls_config(tls).user_agent(concat!("stackslice/", env!("CARGO_PKG_VERSION")))
}
