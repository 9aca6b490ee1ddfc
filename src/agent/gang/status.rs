//! The status port, for the kubelet's probe and the operator.

use std::rc::Rc;

use anyhow::Result;
use http::header::{AUTHORIZATION, CONTENT_TYPE};
use http::{Method, Request, Response, StatusCode};
use hyper::body::Incoming;
use ring::digest::{SHA256, digest};
use tokio::task::spawn_local;

use super::Hub;
use crate::agent::coordination::Input;
use crate::agent::net;
use crate::protocol::{ATTEMPT_HEADER, Answer, LEADER_PATH, STARTED_PATH, STATUS_PATH, Sample, WAIT_PATH};

const LONGEST_REQUEST: usize = 8 << 10;

/// Serves for as long as the agent runs.
pub fn open(hub: Rc<Hub>) -> Result<()> {
    let listener = net::bind(hub.settings.own_address(), hub.rendezvous().status_port)?;
    spawn_local(net::serve_http(listener, LONGEST_REQUEST, async move |request| {
        let (status, body) = respond(&hub, &request);
        let response = Response::builder().status(status).header(CONTENT_TYPE, "application/json");
        response.header(ATTEMPT_HEADER, &hub.rendezvous().attempt_id).body(body)
    }));
    Ok(())
}

fn respond(hub: &Hub, request: &Request<Incoming>) -> (StatusCode, String) {
    let (reporter, token) = (&hub.reporter, &hub.rendezvous().status_token);
    let has_started = *hub.executor.has_started.borrow();
    let status = match (request.method(), request.uri().path()) {
        (&Method::GET, STARTED_PATH) if has_started => return (StatusCode::OK, "true".into()),
        (&Method::GET, STARTED_PATH) => return (StatusCode::SERVICE_UNAVAILABLE, "false".into()),
        (&Method::GET, STATUS_PATH) => {
            let report = reporter.report.borrow().clone();
            let answer = if has_token(request, token) {
                hub.polled.notify_one();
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
        // A spare has no gang to wait for.
        (&Method::PUT, WAIT_PATH) if hub.settings.is_waiting_spare() => StatusCode::OK,
        (&Method::PUT, WAIT_PATH) => {
            hub.inputs.send(Input::Wait).ok();
            StatusCode::OK
        }
        (&Method::PUT, path) if let Some(Ok(address)) = path.strip_prefix(LEADER_PATH).map(str::parse) => {
            // Hearing the same address again must not cut a handshake short.
            hub.told_leader.send_if_modified(|known| known.replace(address) != Some(address));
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
