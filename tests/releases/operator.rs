//! The real operator, and just enough of an API server on loopback to show it one stored job or sweep.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::{fs, io, thread};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{MUSTER, Process, Stored, wait_for, without};

pub struct Operator {
    server: Arc<Mutex<Server>>,
    job: Value,
    _process: Process,
    _folder: TempDir,
}

impl Operator {
    pub fn start(stored: &Stored) -> Self {
        let mut server = Server::default();
        server.store(stored.job.clone());
        for object in &stored.objects {
            // With no addresses, the operator calls no agent.
            server.store(without(object, &["podIP", "podIPs"]));
        }
        let server = Arc::new(Mutex::new(server));
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let kubeconfig = json!({
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test"}}],
            "clusters": [{"name": "test", "cluster": {"server": format!("http://{}", listener.local_addr().unwrap())}}],
        });
        let shared = server.clone();
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let server = shared.clone();
                thread::spawn(move || serve(&server, stream));
            }
        });

        let folder = TempDir::new().unwrap();
        fs::write(folder.path().join("kubeconfig"), kubeconfig.to_string()).unwrap();
        let mut command = Command::new(MUSTER);
        command.args(["operator", "--listen-port=0"]).env_clear().env("RUST_LOG", "warn");
        let process = Process(command.env("KUBECONFIG", folder.path().join("kubeconfig")).spawn().unwrap());
        Self { server, job: stored.job.clone(), _process: process, _folder: folder }
    }

    /// The object of this kind and name as it is now, or null.
    pub fn current(&self, object: &Value) -> Value {
        self.server.lock().unwrap().objects.get(&path(object)).cloned().unwrap_or_default()
    }

    #[track_caller]
    pub fn status_when(&self, holds: impl Fn(&Value) -> bool) -> Value {
        wait_for("the status", || Some(self.current(&self.job)["status"].take()).filter(&holds))
    }

    /// Raises an object's generation, as an edit that starts no run does, and returns the status that answers it.
    pub fn edit(&self, object: &Value) -> Value {
        let mut server = self.server.lock().unwrap();
        let mut edited = server.objects[&path(object)].clone();
        let generation = edited["metadata"]["generation"].as_u64().unwrap() + 1;
        edited["metadata"]["generation"] = json!(generation);
        server.store(edited);
        drop(server);
        let is_answer = |status: &Value| status["observedGeneration"] == generation;
        wait_for("the answer", || Some(self.current(object)["status"].take()).filter(is_answer))
    }

    /// The method and path of each write so far.
    pub fn writes(&self) -> Vec<String> {
        self.server.lock().unwrap().writes.clone()
    }
}

#[derive(Default)]
struct Server {
    /// By [`path`].
    objects: BTreeMap<String, Value>,
    version: u64,
    /// Each with the path of its collection.
    watches: Vec<(String, TcpStream)>,
    writes: Vec<String>,
}

/// An object's path, less the namespace that all share: `/api/v1/pods/NAME`.
fn path(object: &Value) -> String {
    let text = |pointer| object.pointer(pointer).and_then(Value::as_str).unwrap_or_default();
    let root = if text("/apiVersion").contains('/') { "apis" } else { "api" };
    format!("/{root}/{}/{}s/{}", text("/apiVersion"), text("/kind").to_lowercase(), text("/metadata/name"))
}

fn failure(code: u16, reason: &str) -> (u16, Value) {
    (code, json!({"kind": "Status", "status": "Failure", "code": code, "reason": reason, "message": reason}))
}

fn notify(mut watch: &TcpStream, object: &Value) {
    // The type must come first. Writing fails only once the operator has gone.
    let _ = watch.write_all(format!("{{\"type\":\"MODIFIED\",\"object\":{object}}}\n").as_bytes());
}

fn serve(server: &Mutex<Server>, mut stream: TcpStream) -> io::Result<()> {
    let mut reader = BufReader::new(&stream);
    let head: Vec<_> =
        reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let body = serde_json::from_reader(reader.take(length.unwrap_or(0))).unwrap_or_default();
    let Some((method, rest)) = head.first().and_then(|line| line.split_once(' ')) else { return Ok(()) };
    let path = rest.split(['?', ' ']).next().unwrap().replace("/namespaces/team", "");

    let mut server = server.lock().unwrap();
    if rest.contains("watch=true") {
        write!(stream, "HTTP/1.0 200 OK\r\n\r\n")?;
        for object in server.list(&path) {
            notify(&stream, object);
        }
        server.watches.push((path, stream));
        return Ok(());
    }
    let (code, answer) = server.answer(method, &path, body);
    write!(stream, "HTTP/1.0 {code} Done\r\n\r\n{answer}")
}

impl Server {
    fn store(&mut self, mut object: Value) -> Value {
        self.version += 1;
        object["metadata"]["resourceVersion"] = json!(self.version.to_string());
        let path = path(&object);
        for (_, watch) in self.watches.iter().filter(|(collection, _)| path.starts_with(collection)) {
            notify(watch, &object);
        }
        self.objects.insert(path, object.clone());
        object
    }

    fn list(&self, collection: &str) -> Vec<&Value> {
        self.objects
            .iter()
            .filter(|(path, _)| path.starts_with(collection))
            .map(|(_, object)| object)
            .collect()
    }

    /// Only creations and changes of a status take effect. Other writes are noted, and answered with the object as it is.
    fn answer(&mut self, method: &str, url: &str, mut body: Value) -> (u16, Value) {
        if method != "GET" {
            self.writes.push(format!("{method} {url}"));
        }
        let is_collection = url.split('/').count() == if url.starts_with("/apis/") { 5 } else { 4 };
        match (method, self.objects.get(url.trim_end_matches("/status")).cloned()) {
            ("GET", _) if is_collection => (
                200,
                json!({"metadata": {"resourceVersion": self.version.to_string()}, "items": self.list(url)}),
            ),
            ("POST", _) if body["kind"] == "Event" => (201, body),
            ("POST", _) if self.objects.contains_key(&path(&body)) => failure(409, "AlreadyExists"),
            ("POST", _) => {
                body["metadata"]["uid"] = json!(format!("uid-{}", self.version));
                (201, self.store(body))
            }
            ("PATCH", Some(mut job)) if url.starts_with("/apis/muster.dev/") && url.ends_with("/status") => {
                for operation in body.as_array().expect("a JSON patch") {
                    *job.pointer_mut(operation["path"].as_str().unwrap()).unwrap() =
                        operation["value"].clone();
                }
                let latest = &self.objects[&path(&job)]["metadata"]["resourceVersion"];
                if job["metadata"]["resourceVersion"] == *latest {
                    (200, self.store(job))
                } else {
                    failure(409, "Conflict")
                }
            }
            (_, Some(object)) => (200, object),
            (_, None) => failure(404, "NotFound"),
        }
    }
}
