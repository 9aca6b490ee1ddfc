//! The two ports, and callers who do not belong.

use std::io::{Read, Write};
use std::sync::Arc;

use serde_json::json;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};

use crate::gang::*;

#[test]
fn the_status_has_the_ranks_words_only_for_the_bearer_of_the_token() {
    let script = "[ $RESTARTS = 1 ] || { echo private; exit 1; }; touch up; await never";
    let gang = Gang::new(1, 1, script).with("policy.maxRestarts", 2).start();
    gang.await_files(&["up"]);
    for (token, message) in [("secret", json!("private")), ("secre", json!(null)), ("", json!(null))] {
        let (code, report) = gang.get(0, "/status", token);
        assert_eq!((code, &report["counters"]["restarts"]), (200, &json!(1)));
        assert_has(&report["recovered"][0], json!({"exitCode": 1, "message": message}));
    }
    assert_eq!(gang.get(0, "/started", "").0, 200);
    assert_eq!(gang.get(0, "/other", "").0, 404);
}

#[test]
fn garbage_and_idle_callers_neither_harm_the_gang_nor_keep_it_from_meeting() {
    let mut gang = Gang::new(2, 1, "true");
    gang.start_replica(0);
    let mut rng = fastrand::Rng::with_seed(1);
    let mut idle = Vec::new();
    for port in [COORDINATION_PORT, STATUS_PORT] {
        for opening in [&b""[..], b"\x16\x03\x01", b"\x16\x03\x01\x00\x40\x01", b"GET /status "].repeat(25) {
            let length = 1 << rng.u8(..17);
            let garbage: Vec<_> = opening.iter().copied().chain((0..length).map(|_| rng.u8(..))).collect();
            gang.connect(0, port).write_all(&garbage).ok();
        }
        let mut endless = gang.connect(0, port);
        assert!((0..1024).any(|_| endless.write_all(&[b'a'; 1 << 16]).is_err()), "it took 64 MiB");
        idle.extend((0..200).map(|_| gang.connect(0, port)));
    }
    assert_eq!(gang.get(0, "/started", "").0, 503);
    gang.start_replica(1);
    assert_eq!(gang.wait(), [0, 0]);
}

type Keys = (String, String);

fn dial(gang: &Gang, replica: u32, keys: Option<&Keys>, id: Option<&str>) -> impl Read + Write + use<> {
    let certificate = |pem: &str| CertificateDer::from_pem_slice(pem.as_bytes()).unwrap();
    let mut roots = RootCertStore::empty();
    roots.add(certificate(&gang.keys.0)).unwrap();
    #[allow(deprecated, reason = "the agent's own choice")]
    let provider = Arc::new(tokio_rustls::rustls::crypto::ring::default_provider());
    let config = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
    let config = config.unwrap().with_root_certificates(roots);
    let mut config = match keys {
        Some((pem, key)) => {
            let key = PrivateKeyDer::from_pem_slice(key.as_bytes()).unwrap();
            config.with_client_auth_cert(vec![certificate(pem)], key).unwrap()
        }
        None => config.with_no_client_auth(),
    };
    let protocol = |id: &str| ring::digest::digest(&ring::digest::SHA256, id.as_bytes()).as_ref().to_vec();
    config.alpn_protocols = id.map(protocol).into_iter().collect();
    let connection = ClientConnection::new(Arc::new(config), "muster-agent".try_into().unwrap()).unwrap();
    StreamOwned::new(connection, gang.connect(replica, COORDINATION_PORT))
}

fn frame(message: &serde_json::Value) -> Vec<u8> {
    let body = message.to_string();
    [&(body.len() as u32).to_be_bytes(), body.as_bytes()].concat()
}

fn receive(stream: &mut impl Read) -> serde_json::Value {
    let mut length = [0; 4];
    stream.read_exact(&mut length).unwrap();
    serde_json::from_reader(stream.take(u32::from_be_bytes(length).into())).unwrap()
}

/// Sends a first message to a replica's agent, and waits until it answers or hangs up.
fn call(gang: &Gang, replica: u32, keys: Option<&Keys>, id: Option<&str>, hello: serde_json::Value) {
    let mut stream = dial(gang, replica, keys, id);
    stream.write_all(&frame(&hello)).ok();
    stream.read_exact(&mut [0]).ok();
}

#[test]
fn a_command_runs_only_with_this_jobs_key_attempt_and_start() {
    let mut gang = Gang::new(2, 1, "touch up; await go").with("work.start", "Leader").start();
    gang.await_files(&["up"]);
    let (own, other, id) = (Some(&gang.keys), keys(), gang.orders["gang"]["id"].as_str());
    for (name, keys, id, restarts) in [
        ("no key", None, id, 0),
        ("another job", Some(&other), id, 0),
        ("another attempt", own, Some("earlier"), 0),
        ("no attempt", own, None, 0),
        ("another start", own, id, 1),
        ("ours", own, id, 0),
    ] {
        let request = json!({"restarts": restarts, "line": format!("echo {name} >> ran"), "driver_env": {}});
        call(&gang, 1, keys, id, json!({"Shell": request}));
    }
    gang.write("go", "");
    assert_eq!(gang.wait(), [0, 0]);
    assert_eq!(gang.read("ran"), "ours\n");
}

#[test]
fn without_a_driver_there_is_no_remote_shell_and_a_seat_is_taken_only_once() {
    let mut gang = Gang::new(2, 1, "touch up.$RANK; await go").start();
    gang.await_files(&["up.0", "up.1"]);
    let shell = json!({"Shell": {"restarts": 0, "line": "touch ran", "driver_env": {}}});
    let joins = [0, 1, 2].map(|replica| json!({"Join": {"replica": replica, "version": 2}}));
    for hello in joins.into_iter().chain([shell, json!("nonsense")]) {
        call(&gang, 0, Some(&gang.keys), gang.orders["gang"]["id"].as_str(), hello);
    }
    gang.write("go", "");
    assert_eq!(gang.wait(), [0, 0]);
    assert!(!gang.path("ran").exists());
}

#[test]
fn a_member_passes_over_the_leader_of_an_earlier_attempt() {
    let mut earlier = Gang::new(2, 1, "touch ran");
    earlier.start_replica(0);
    earlier.connect(0, COORDINATION_PORT);
    let mut gang = Gang::new(2, 1, "true");
    gang.keys = earlier.keys.clone();
    let routes = json!([earlier.address(0), gang.address(0)]);
    assert_eq!(gang.with("gang.leader", routes).start().wait(), [0, 0]);
    assert!(earlier.is_running(0) && !earlier.path("ran").exists());
}

#[test]
fn a_caller_of_http_1_0_gets_a_plain_answer_with_the_attempt_id() {
    let gang = Gang::new(1, 1, "await never").start();
    let (mut stream, mut answer) = (gang.connect(0, STATUS_PORT), String::new());
    stream.write_all(b"GET /status HTTP/1.0\r\n\r\n").unwrap();
    stream.read_to_string(&mut answer).unwrap();
    let (head, body) = answer.split_once("\r\n\r\n").unwrap();
    let header = format!("muster-gang: {}", gang.orders["gang"]["id"].as_str().unwrap());
    assert!(head.lines().any(|line| line == header), "{head}");
    assert!(body.starts_with(r#"{"counters":"#) && body.ends_with('}'), "{body}");
}

#[test]
fn a_long_message_takes_no_memory_until_it_arrives() {
    let mut gang = Gang::new(2, 1, "true");
    gang.start_replica(0);
    let announce = |_| {
        let mut stream = dial(&gang, 0, Some(&gang.keys), gang.orders["gang"]["id"].as_str());
        for piece in [&(60u32 << 20).to_be_bytes()[..], b"{"] {
            stream.write_all(piece).unwrap();
            gang.get(0, "/started", "");
        }
        stream
    };
    let _callers: Vec<_> = (0..4).map(announce).collect();
    let status = std::fs::read_to_string(format!("/proc/{}/status", gang.pid(0))).unwrap();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next());
    assert!(peak.unwrap().parse::<u32>().unwrap() < 60 << 10, "{peak:?} kB");
}

#[test]
fn an_agent_of_another_version_is_told_so_and_ends_the_attempt() {
    for version in [2, 999] {
        let mut gang = Gang::new(2, 1, "true");
        gang.start_replica(0);
        let mut peer = dial(&gang, 0, Some(&gang.keys), gang.orders["gang"]["id"].as_str());
        peer.write_all(&frame(&json!({"Join": {"replica": 1, "version": version}}))).unwrap();
        assert_has(&receive(&mut peer)["End"]["ending"], json!({"cause": "Setup", "replica": 1}));
        drop(peer);
        assert!(gang.ending()["message"].as_str().unwrap().contains(&format!("protocol version {version} ")));
    }
}

#[test]
fn nothing_that_is_sent_to_the_status_port_gives_a_pod_other_orders() {
    let gang = Gang::new(1, 1, "touch up$RESTARTS; await never").start();
    gang.await_files(&["up0"]);
    let mut orders = gang.orders.clone();
    orders["replacements"] = json!({"seating": 1});
    let body = json!({"replica": 0, "orders": orders, "env": {}}).to_string();
    for target in ["PUT /assignment", "POST /assignment", "PUT /status", "PUT /leader/../given/assignment"] {
        let (mut stream, mut answer) = (gang.connect(0, STATUS_PORT), String::new());
        let head =
            format!("{target} HTTP/1.1\r\nAuthorization: Bearer secret\r\nContent-Length: {}", body.len());
        stream.write_all(format!("{head}\r\n\r\n{body}").as_bytes()).unwrap();
        stream.read_to_string(&mut answer).unwrap();
        assert!(answer.starts_with("HTTP/1.1 400"), "{target}: {answer}");
    }
    assert_eq!(gang.get(0, "/status", "secret").1["seating"], json!(null));
}
