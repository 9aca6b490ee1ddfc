//! Kubeflow's progress endpoint, on the pod's loopback. Transformers posts to it by itself.

use std::net::Ipv4Addr;

use http::{Response, StatusCode};
use http_body_util::{BodyExt, Limited};
use tokio::task::spawn_local;

use crate::agent::net::{bind, serve_http};
use crate::protocol::Environment;

const LONGEST_POST: usize = 64 << 10;

/// Opens the endpoint and returns its URL. `take` gets each post's body.
pub fn open(environment: &Environment, take: impl Fn(&[u8]) + 'static) -> Option<String> {
    let host = Ipv4Addr::LOCALHOST.to_string();
    let variable = |name: &str| environment.get(name).or_else(|| environment.get(&name.to_uppercase()));
    // Python would send the posts to the proxy, and hold up the training for its answer.
    if variable("http_proxy").is_some() && !variable("no_proxy").is_some_and(|hosts| hosts.contains(&host)) {
        return None;
    }
    let listener = bind(Some(&host), 0).ok()?;
    // On a node's own network, other pods can reach the port.
    let path = format!("/{:032x}", fastrand::u128(..));
    let url = format!("http://{}{path}", listener.local_addr().ok()?);
    spawn_local(serve_http(listener, LONGEST_POST, async move |request| {
        let is_ours = request.uri().path() == path;
        let body = Limited::new(request.into_body(), LONGEST_POST).collect().await;
        let is_taken = is_ours && body.map(|body| take(&body.to_bytes())).is_ok();
        let status = if is_taken { StatusCode::OK } else { StatusCode::BAD_REQUEST };
        Response::builder().status(status).body(String::new())
    }));
    Some(url)
}
