//! Which proxy leads to the API server, by kubectl's rules.

use std::net::{IpAddr, Ipv6Addr};

use anyhow::{Context, Result};
use http::Uri;
use ipnet::IpNet;

/// `configured` is the kubeconfig's `proxy-url`, which no variable overrides. `variable` reads the environment.
pub fn choose(
    server: &Uri,
    configured: Option<&str>,
    variable: impl Fn(&str) -> Option<String>,
) -> Result<Option<Uri>> {
    if let Some(url) = configured.filter(|url| !url.is_empty()) {
        return parse(url, "the kubeconfig's proxy-url").map(Some);
    }
    let in_either_case = |name: &str| {
        [name, &name.to_lowercase()].into_iter().filter_map(&variable).find(|value| !value.is_empty())
    };
    let (name, usual_port) =
        if server.scheme_str() == Some("http") { ("HTTP_PROXY", 80) } else { ("HTTPS_PROXY", 443) };
    let host = without_brackets(server.host().unwrap_or_default()).to_lowercase();
    let port = server.port_u16().unwrap_or(usual_port);
    let exempt = in_either_case("NO_PROXY").unwrap_or_default().to_lowercase();
    if is_loopback(&host) || exempt.split(',').any(|entry| covers(entry.trim(), &host, port)) {
        return Ok(None);
    }
    in_either_case(name).map(|url| parse(&url, name)).transpose()
}

/// A proxy's host and port, without the password that its URL may hold.
pub fn address(proxy: &Uri) -> &str {
    proxy.authority().and_then(|authority| authority.as_str().rsplit('@').next()).unwrap_or_default()
}

fn parse(url: &str, source: &str) -> Result<Uri> {
    let (scheme, rest) = url.trim().split_once("://").unwrap_or(("http", url.trim()));
    let (scheme, authority) = (scheme.to_lowercase(), rest.trim_end_matches('/'));
    let read = |port: &str| format!("{scheme}://{authority}{port}").parse::<Uri>().ok();
    let proxy = match scheme.as_str() {
        "http" | "https" => read(""),
        "socks5" | "socks5h" => read("").filter(|proxy| proxy.port().is_some()).or_else(|| read(":1080")),
        _ => None,
    };
    proxy.with_context(|| format!("{source} is not valid: write http://HOST:PORT, or https:// or socks5://"))
}

fn is_loopback(host: &str) -> bool {
    host == "localhost" || ip(host).is_some_and(|address| address.is_loopback())
}

/// Whether an entry of `NO_PROXY` covers a server. One that cannot be read covers none.
fn covers(entry: &str, host: &str, port: u16) -> bool {
    if entry == "*" {
        return true;
    }
    if let Ok(network) = entry.parse::<IpNet>() {
        return ip(host).is_some_and(|address| network.contains(&address));
    }
    let name = match entry.rsplit_once(':') {
        Some(_) if entry.parse::<Ipv6Addr>().is_ok() => entry,
        Some((name, only_port)) if only_port.parse() == Ok(port) => without_brackets(name),
        Some(_) => return false,
        None => entry,
    };
    if let Some(address) = ip(host) {
        return ip(name) == Some(address);
    }
    match name.strip_prefix("*.").or(name.strip_prefix('.')) {
        Some(domain) => host.ends_with(&format!(".{domain}")),
        None => !name.is_empty() && (host == name || host.ends_with(&format!(".{name}"))),
    }
}

fn ip(host: &str) -> Option<IpAddr> {
    host.parse().ok().map(|address: IpAddr| address.to_canonical())
}

fn without_brackets(host: &str) -> &str {
    host.trim_start_matches('[').trim_end_matches(']')
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(server: &str, configured: Option<&str>, variables: &[(&str, &str)]) -> Result<Option<String>> {
        let variable = |name: &str| Some(variables.iter().find(|(known, _)| *known == name)?.1.to_owned());
        Ok(choose(&server.parse().unwrap(), configured, variable)?.map(|proxy| proxy.to_string()))
    }

    #[test]
    fn no_proxy_is_read_as_kubectl_reads_it() {
        for (host, covering, others) in [
            (
                "Api.example.org",
                "*|a,*|example.org|.example.org|*.example.org|API.example.org|example.org:443|,a b,, org ,",
                "|,|ample.org|.api.example.org|example.org:6443|*example.org|a example.org|0.0.0.0/0|:443",
            ),
            (
                "10.1.2.3:6443",
                "*|10.1.2.3|10.1.2.3:6443|10.0.0.0/8|10.1.2.9/24|::ffff:10.1.2.3",
                "10.1.2.3:443|10.2.0.0/16|10.1.2.3/99|10.1.*|10.1.2.30|::/0",
            ),
            ("[fd00::1]:6443", "fd00::1|FD00:0::1|[fd00::1]:6443|fd00::/8", "[fd00::1]:443|fd00::2|fe00::/8"),
        ] {
            let is_direct = |entries| {
                let variables = [("HTTPS_PROXY", "proxy:3128"), ("NO_PROXY", entries)];
                chosen(&format!("https://{host}"), None, &variables).unwrap().is_none()
            };
            covering.split('|').for_each(|entries| assert!(is_direct(entries), "{host} in {entries}"));
            others.split('|').for_each(|entries| assert!(!is_direct(entries), "{host} in {entries}"));
        }
    }

    #[test]
    fn the_kubeconfig_wins_and_then_the_variable_for_the_scheme() {
        let all =
            [("HTTPS_PROXY", "secure:1"), ("https_proxy", "lower:2"), ("http_proxy", "SOCKS5://plain/")];
        for (server, configured, variables, expected) in [
            ("https://a", None, &all[..], Some("http://secure:1/")),
            ("https://a", Some(""), &[("HTTPS_PROXY", ""), all[1]], Some("http://lower:2/")),
            ("http://a", None, &all, Some("socks5://plain:1080/")),
            ("http://a", None, &all[..2], None),
            ("https://a", None, &[all[0], ("no_proxy", "a")], None),
            ("https://localhost:6443", None, &all, None),
            ("https://127.0.0.9", None, &all, None),
            ("https://[::1]", None, &all, None),
            ("https://[::1]", Some("socks5://own:9"), &[all[0], ("NO_PROXY", "*")], Some("socks5://own:9/")),
        ] {
            assert_eq!(chosen(server, configured, variables).unwrap().as_deref(), expected, "{server}");
        }
    }

    #[test]
    fn a_bad_url_is_named_by_its_source_since_it_may_hold_a_password() {
        for url in ["ftp://me:secret@proxy", "http://me:secret@a b", "http://"] {
            let error = chosen("https://a", None, &[("HTTPS_PROXY", url)]).unwrap_err().to_string();
            assert!(error.starts_with("HTTPS_PROXY is not valid") && !error.contains("secret"), "{error}");
        }
    }
}
