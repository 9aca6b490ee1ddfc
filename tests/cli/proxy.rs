//! Reaching a cluster through a proxy. The proxy and a stand-in for the API server listen on loopback.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use serde_json::{Value, json};
use tokio_rustls::rustls::pki_types::PrivateKeyDer;
use tokio_rustls::rustls::{ServerConfig, ServerConnection, StreamOwned};

use crate::logs::pod;
use crate::support::{Folder, Ran};

/// It leads to this machine, but does not count as loopback, for which no proxy is ever used.
const HOST: &str = "0.0.0.0";

struct Network {
    folder: Folder,
    cluster: Value,
    server_port: u16,
    proxy_port: u16,
    /// What the proxy was asked: the head of an HTTP request, or `socks`.
    requests: Arc<Mutex<Vec<String>>>,
}

impl Network {
    fn new() -> Self {
        let made = rcgen::generate_simple_self_signed(["api.test".to_owned()]).unwrap();
        let key = PrivateKeyDer::Pkcs8(made.signing_key.serialize_der().into());
        #[allow(deprecated, reason = "ring is the one provider that is built")]
        let tls = ServerConfig::builder().with_no_client_auth();
        let tls = Arc::new(tls.with_single_cert(vec![made.cert.der().clone()], key).unwrap());
        let server_port = listen(move |stream| {
            serve(StreamOwned::new(ServerConnection::new(tls.clone()).unwrap(), stream))
        });
        let requests = Arc::new(Mutex::new(Vec::new()));
        let seen = requests.clone();
        let proxy_port = listen(move |stream| tunnel(stream, server_port, &seen));
        let cluster = json!({
            "server": format!("https://{HOST}:{server_port}"),
            "tls-server-name": "api.test",
            "certificate-authority-data": STANDARD.encode(made.cert.pem()),
        });
        Self { folder: Folder::new(), cluster, server_port, proxy_port, requests }
    }

    /// Runs a command, and gives what the proxy saw of it.
    fn muster(&self, arguments: &str, variables: &[(&str, &str)]) -> (Ran, Vec<String>) {
        let kubeconfig = json!({
            "current-context": "here",
            "contexts": [{"name": "here", "context": {"cluster": "here", "user": "me"}}],
            "clusters": [{"name": "here", "cluster": self.cluster}],
            "users": [{"name": "me", "user": {"token": "mine"}}],
        });
        self.folder.write(".kube/config", kubeconfig.to_string());
        let ran = self.folder.command(arguments).envs(variables.iter().copied()).output().unwrap().into();
        (ran, std::mem::take(&mut self.requests.lock().unwrap()))
    }
}

fn listen(handle: impl Fn(TcpStream) -> io::Result<()> + Clone + Send + 'static) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let handle = handle.clone();
            thread::spawn(move || handle(stream));
        }
    });
    port
}

fn read_head(stream: &mut impl Read) -> io::Result<String> {
    let (mut head, mut byte) = (Vec::new(), [0]);
    while !head.ends_with(b"\r\n\r\n") {
        stream.read_exact(&mut byte)?;
        head.extend(byte);
    }
    Ok(String::from_utf8(head).unwrap())
}

/// Speaks SOCKS5 or HTTP, and leads only to the stand-in.
fn tunnel(mut client: TcpStream, server_port: u16, seen: &Mutex<Vec<String>>) -> io::Result<()> {
    let mut first = [0];
    client.peek(&mut first)?;
    if first == [5] {
        client.read_exact(&mut [0; 3])?;
        client.write_all(&[5, 0])?;
        client.read_exact(&mut [0; 10])?;
        seen.lock().unwrap().push("socks".into());
        client.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0])?;
    } else {
        let head = read_head(&mut client)?;
        let is_refused = head.contains(&STANDARD.encode("me:wrong"));
        seen.lock().unwrap().push(head);
        write!(client, "HTTP/1.1 {} -\r\n\r\n", if is_refused { 407 } else { 200 })?;
    }
    let server = TcpStream::connect(("127.0.0.1", server_port))?;
    let pump = |mut from: &TcpStream, mut to: &TcpStream| {
        let _ = io::copy(&mut from, &mut to);
        to.shutdown(Shutdown::Write)
    };
    thread::scope(|threads| {
        threads.spawn(|| pump(&client, &server));
        pump(&server, &client)
    })
}

/// A running job of one pod, in which every command prints `hello`.
fn serve(mut stream: impl Read + Write) -> io::Result<()> {
    let head = read_head(&mut stream)?;
    assert!(head.contains("authorization: Bearer mine"), "{head}");
    if let Some(key) = head.lines().find_map(|line| line.strip_prefix("sec-websocket-key: ")) {
        let proof = format!("{key}258EAFA5-E914-47DA-95CA-C5AB0DC85B11");
        let proof = STANDARD.encode(digest(&SHA1_FOR_LEGACY_USE_ONLY, proof.as_bytes()));
        write!(
            stream,
            "HTTP/1.1 101 -\r\nConnection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Accept: {proof}\r\n\
             Sec-WebSocket-Protocol: v5.channel.k8s.io\r\n\r\n"
        )?;
        // A binary frame for standard output, and one for the exit status.
        for message in ["\x01hello\n", "\x03{\"status\": \"Success\"}"] {
            stream.write_all(&[&[0x82, message.len() as u8], message.as_bytes()].concat())?;
        }
        stream.write_all(&[0x88, 0])?;
        return io::copy(&mut stream, &mut io::sink()).map(drop);
    }
    let body = match head.split([' ', '?']).nth(1).is_some_and(|path| path.ends_with("/pods")) {
        true => json!({"metadata": {}, "items": [pod(0, false)]}),
        false => {
            let (spec, status) = (json!({"image": "i", "command": ["a"]}), json!({"phase": "Running"}));
            json!({"metadata": {"name": "job", "uid": "u"}, "spec": spec, "status": status})
        }
    };
    let body = body.to_string();
    write!(stream, "HTTP/1.1 200 -\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}", body.len())?;
    stream.flush()
}

#[test]
fn requests_and_exec_go_through_the_proxy_of_the_variable_or_of_the_kubeconfig() {
    let mut network = Network::new();
    let (bare, connect) =
        (format!("127.0.0.1:{}", network.proxy_port), format!("CONNECT {HOST}:{} ", network.server_port));
    let (with_password, socks) = (format!("http://me:p%40ss@{bare}/"), format!("socks5://{bare}"));
    for (configured, variables, asked) in [
        ("", [("HTTPS_PROXY", &*bare), ("NO_PROXY", ",localhost, 10.0.0.0/8,a b,")], &*connect),
        ("", [("https_proxy", &with_password), ("no_proxy", "0.0.0.0:1")], &STANDARD.encode("me:p@ss")),
        (&socks, [("HTTPS_PROXY", &bare), ("NO_PROXY", "*")], "socks"),
    ] {
        network.cluster["proxy-url"] = configured.into();
        for (command, printed, connections) in [("status job", "Running", 2), ("exec job -- a", "hello", 3)] {
            let (ran, requests) = network.muster(command, &variables);
            ran.exits(0).says(printed);
            assert!(
                requests.len() >= connections && requests.iter().all(|it| it.contains(asked)),
                "{requests:?}"
            );
        }
    }
}

#[test]
fn a_server_in_no_proxy_or_on_loopback_is_reached_directly() {
    let mut network = Network::new();
    let (proxy, with_port) =
        (format!("127.0.0.1:{}", network.proxy_port), format!("{HOST}:{}", network.server_port));
    for (host, exempt) in
        [(HOST, HOST), (HOST, &with_port), (HOST, "a,0.0.0.0/8,"), (HOST, "*"), ("127.0.0.1", "")]
    {
        network.cluster["server"] = format!("https://{host}:{}", network.server_port).into();
        let (ran, requests) = network.muster("status job", &[("HTTPS_PROXY", &proxy), ("NO_PROXY", exempt)]);
        assert_eq!((ran.code, requests.len()), (Some(0), 0), "{exempt}: {}", ran.err);
    }
}

#[test]
fn a_proxy_that_refuses_is_named_without_its_password() {
    let network = Network::new();
    let address = format!("127.0.0.1:{}", network.proxy_port);
    let (ran, _) = network.muster("status job", &[("HTTPS_PROXY", &format!("http://me:wrong@{address}"))]);
    let ran = ran.exits(1).says(&format!("through the proxy {address}")).says("authorization required");
    assert!(!ran.err.contains("wrong"), "{}", ran.err);
}
