//! The status port: just enough HTTP for the kubelet's probe and the operator.

use std::rc::Rc;

use ring::digest::{SHA256, digest};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};

use super::listen;
use crate::agent::run::Agent;
use crate::protocol::{GANG_HEADER, LEADER_PATH, STARTED_PATH, STATUS_PATH};

const LONGEST_REQUEST: u64 = 8 << 10;

pub async fn serve(listener: TcpListener, agent: Rc<Agent>) {
    let answer = async |mut stream: TcpStream| {
        let mut request = String::new();
        let mut reader = BufReader::with_capacity(1024, (&mut stream).take(LONGEST_REQUEST));
        while !request.ends_with("\n\r\n") && !request.ends_with("\n\n") {
            reader.read_line(&mut request).await.ok().filter(|length| *length > 0)?;
        }
        let (status, body) = respond(&request, &agent);
        let (length, gang) = (body.len(), &agent.settings.orders.gang.id);
        let headers = format!(
            "content-type: application/json\r\ncontent-length: {length}\r\nconnection: close\r\n{GANG_HEADER}: {gang}"
        );
        stream.write_all(format!("HTTP/1.1 {status}\r\n{headers}\r\n\r\n{body}").as_bytes()).await.ok()
    };
    listen::serve(listener, 0, answer).await;
}

fn respond(request: &str, agent: &Agent) -> (&'static str, String) {
    let trusted = || bears(request, &agent.settings.orders.gang.status_token);
    let mut words = request.split([' ', '?']);
    match (words.next().unwrap_or_default(), words.next().unwrap_or_default()) {
        ("GET", STARTED_PATH) if agent.started.get() => ("200 OK", "true".into()),
        ("GET", STARTED_PATH) => ("503 Service Unavailable", "false".into()),
        ("GET", STATUS_PATH) => {
            let report = agent.report.borrow().clone();
            let report = if trusted() { report } else { report.redacted() };
            ("200 OK", serde_json::to_string(&report).unwrap_or_default())
        }
        ("GET", _) => ("404 Not Found", "null".into()),
        ("PUT", _) if !trusted() => ("403 Forbidden", "null".into()),
        ("PUT", path) if let Some(Ok(address)) = path.strip_prefix(LEADER_PATH).map(str::parse) => {
            // Hearing the same again must not cut a handshake short.
            agent.leader_address.send_if_modified(|known| known.replace(address) != Some(address));
            ("200 OK", "null".into())
        }
        _ => ("400 Bad Request", "null".into()),
    }
}

fn bears(request: &str, token: &str) -> bool {
    // Digests are compared, so that the time taken says nothing of the token.
    let hash = |text: &str| digest(&SHA256, text.as_bytes());
    let headers = request.lines().filter_map(|line| line.split_once(':'));
    headers
        .filter(|(name, _)| name.eq_ignore_ascii_case("authorization"))
        .filter_map(|(_, value)| value.trim().strip_prefix("Bearer "))
        .any(|given| hash(given).as_ref() == hash(token).as_ref())
}
