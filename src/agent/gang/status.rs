//! The status port, for the kubelet's probe and the operator.

use std::net::IpAddr;

use anyhow::Result;
use http::header::{AUTHORIZATION, CONTENT_TYPE};
use http::{Method, Request, Response, StatusCode};
use hyper::body::Incoming;
use ring::digest::{SHA256, digest};
use tokio::sync::watch;
use tokio::task::spawn_local;

use super::reporter::Reporter;
use crate::agent::net;
use crate::agent::pod::Settings;
use crate::protocol::{ATTEMPT_HEADER, Answer, LEADER_PATH, STARTED_PATH, STATUS_PATH, Sample, WAIT_PATH};

const LONGEST_REQUEST: usize = 8 << 10;

/// What the operator has asked or said.
pub enum Call {
    Poll,
    /// A replacement is on its way.
    Wait,
    /// Replica 0 has this address.
    Leader(IpAddr),
}

/// Serves for as long as the agent runs. `started` is the answer to the kubelet's probe.
pub fn open(
    settings: &Settings,
    reporter: &Reporter,
    started: watch::Receiver<bool>,
    hear: impl Fn(Call) + 'static,
) -> Result<()> {
    let (rendezvous, reporter) = (settings.orders.rendezvous.clone(), reporter.clone());
    let listener = net::bind(settings.own_address().as_deref(), rendezvous.status_port)?;
    spawn_local(net::serve_http(listener, LONGEST_REQUEST, async move |request| {
        let (status, body) = respond(&request, &rendezvous.status_token, &reporter, *started.borrow(), &hear);
        let response = Response::builder().status(status).header(CONTENT_TYPE, "application/json");
        response.header(ATTEMPT_HEADER, &rendezvous.attempt_id).body(body)
    }));
    Ok(())
}

fn respond(
    request: &Request<Incoming>,
    token: &str,
    reporter: &Reporter,
    has_started: bool,
    hear: impl Fn(Call),
) -> (StatusCode, String) {
    let status = match (request.method(), request.uri().path()) {
        (&Method::GET, STARTED_PATH) if has_started => return (StatusCode::OK, "true".into()),
        (&Method::GET, STARTED_PATH) => return (StatusCode::SERVICE_UNAVAILABLE, "false".into()),
        (&Method::GET, STATUS_PATH) => {
            let report = reporter.report.borrow().clone();
            let answer = if has_token(request, token) {
                hear(Call::Poll);
                let sample = Some(reporter.sample.borrow().clone());
                let sample =
                    sample.filter(|sample| *sample != Sample::default() || report.counters.starts > 1);
                Answer { report, sample }
            } else {
                Answer { report: report.redacted(), sample: None }
            };
            return (StatusCode::OK, serde_json::to_string(&answer).unwrap_or_default());
        }
        (&Method::GET, _) => StatusCode::NOT_FOUND,
        (&Method::PUT, _) if !has_token(request, token) => StatusCode::FORBIDDEN,
        (&Method::PUT, WAIT_PATH) => {
            hear(Call::Wait);
            StatusCode::OK
        }
        (&Method::PUT, path) if let Some(Ok(address)) = path.strip_prefix(LEADER_PATH).map(str::parse) => {
            hear(Call::Leader(address));
            StatusCode::OK
        }
        _ => StatusCode::BAD_REQUEST,
    };
    (status, "null".into())
}

fn has_token(request: &Request<Incoming>, token: &str) -> bool {
    // Digests are compared, so that the time taken says nothing of the token.
    let hash = |bytes| digest(&SHA256, bytes);
    let given =
        request.headers().get(AUTHORIZATION).and_then(|value| value.as_bytes().strip_prefix(b"Bearer "));
    given.is_some_and(|given| hash(given).as_ref() == hash(token.as_bytes()).as_ref())
}
