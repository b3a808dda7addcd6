//! Chooses the proxy for an address from the environment: by its scheme, and never for loopback.

use std::net::IpAddr;

use ureq::http::Uri;
use ureq::{Proxy, ProxyProtocol};
use wildmatch::WildMatch;

pub fn proxy_for(url: &Uri) -> Option<Proxy> {
    choose(url, |name| std::env::var(name).ok())
}

fn choose(url: &Uri, environment: impl Fn(&str) -> Option<String>) -> Option<Proxy> {
    let variable = |name: &str| {
        let spellings = [name.to_uppercase(), name.to_lowercase()];
        spellings.iter().filter_map(|name| environment(name)).find(|value| !value.is_empty())
    };
    let host = url.host()?.trim_matches(['[', ']', '.']).to_lowercase();
    let exemptions = variable("no_proxy").unwrap_or_default().to_lowercase();
    if is_loopback(&host) || exemptions.split([',', ' ']).any(|exemption| exempts(exemption, &host, url.port_u16())) {
        return None;
    }
    let address = variable(&format!("{}_proxy", url.scheme_str()?)).or_else(|| variable("all_proxy"))?;
    let is_supported = |proxy: &Proxy| matches!(proxy.protocol(), ProxyProtocol::Http | ProxyProtocol::Https);
    let proxy = Proxy::new(&address).ok().filter(is_supported);
    if proxy.is_none() {
        // The address is not quoted, as it may hold a password.
        log::warn!("the proxy for {host} is not used, as its variable does not hold an http:// or https:// address");
    }
    proxy
}

fn is_loopback(host: &str) -> bool {
    match host.parse::<IpAddr>() {
        // A connection to the unspecified address goes to loopback too.
        Ok(address) => address.to_canonical().is_loopback() || address.is_unspecified(),
        Err(_) => host == "localhost" || host.ends_with(".localhost"),
    }
}

/// Whether one entry of `NO_PROXY` covers `host`. It may be a domain, an address, a network or a pattern.
fn exempts(entry: &str, host: &str, port: Option<u16>) -> bool {
    if let Some((network, bits)) = entry.split_once('/') {
        return is_in_network(host, network, bits).unwrap_or(false);
    }
    let entry = port.and_then(|port| entry.strip_suffix(&format!(":{port}"))).unwrap_or(entry);
    let domain = entry.trim_matches(['[', ']', '.']);
    WildMatch::new(domain).matches(host)
        || host.ends_with(&format!(".{domain}"))
        || (entry.ends_with('.') && host.starts_with(entry))
}

fn is_in_network(host: &str, network: &str, bits: &str) -> Option<bool> {
    let same_bits = match (host.parse().ok()?, network.parse().ok()?) {
        (IpAddr::V4(host), IpAddr::V4(network)) => (host.to_bits() ^ network.to_bits()).leading_zeros(),
        (IpAddr::V6(host), IpAddr::V6(network)) => (host.to_bits() ^ network.to_bits()).leading_zeros(),
        _ => return None,
    };
    Some(same_bits >= bits.parse().ok()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The host of the proxy, or nothing.
    fn chosen(url: &str, variables: &[(&str, &str)]) -> String {
        let environment = |name: &str| variables.iter().find(|pair| pair.0 == name).map(|pair| pair.1.to_owned());
        choose(&url.parse().unwrap(), environment).map(|proxy| proxy.host().to_owned()).unwrap_or_default()
    }

    #[test]
    fn the_scheme_chooses_the_variable() {
        assert_eq!(chosen("http://host", &[("HTTPS_PROXY", "secure")]), "");
        assert_eq!(chosen("https://host", &[("HTTP_PROXY", "plain")]), "");
        assert_eq!(chosen("https://host", &[("ALL_PROXY", "any"), ("https_proxy", "secure")]), "secure");
        assert_eq!(chosen("http://host", &[("ALL_PROXY", "any"), ("HTTP_PROXY", "")]), "any");
        assert_eq!(chosen("http://host", &[("ALL_PROXY", "socks5://any")]), "");
    }

    #[test]
    fn loopback_has_no_proxy() {
        for host in ["127.0.0.1", "127.9.9.9", "[::1]", "[::ffff:127.0.0.1]", "0.0.0.0", "LocalHost.", "a.localhost"] {
            assert_eq!(chosen(&format!("http://{host}:9"), &[("ALL_PROXY", "any")]), "", "{host}");
        }
    }

    #[test]
    fn no_proxy_takes_domains_networks_and_patterns() {
        let variables =
            [("ALL_PROXY", "any"), ("no_proxy", "Corp, .svc,10.0.0.0/9,fd00::/8,db-*,192.168.,one:9,two:8")];
        for host in ["corp", "a.corp", "a.b.svc", "10.127.0.1", "[fd12::1]", "db-1", "192.168.1.1", "one"] {
            assert_eq!(chosen(&format!("http://{host}:9"), &variables), "", "{host}");
        }
        for host in ["acorp", "corp.example", "10.128.0.1", "[fe80::1]", "two"] {
            assert_eq!(chosen(&format!("http://{host}:9"), &variables), "any", "{host}");
        }
    }
}
