//! What the commands say when the cluster lets them down. A stand-in on loopback plays the API server.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

use serde_json::{Value, json};

use crate::support::Folder;

const COMMANDS: [&str; 8] =
    ["status", "status -w", "logs", "logs -f", "wait", "restart", "suspend", "resume"];

/// A folder whose default kubeconfig names a server that answers each path as told, or hangs up.
fn served(answer: fn(&str) -> Option<(u16, Value)>) -> Folder {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let folder = Folder::new();
    let kubeconfig = json!({
        "current-context": "here",
        "contexts": [{"name": "here", "context": {"cluster": "here", "namespace": "team"}}],
        "clusters": [{"name": "here", "cluster": {"server": format!("http://{}", listener.local_addr().unwrap())}}],
    });
    folder.write(".kube/config", kubeconfig.to_string());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let head: Vec<_> = BufReader::new(&stream)
                .lines()
                .map_while(Result::ok)
                .take_while(|line| !line.is_empty())
                .collect();
            if let Some((code, body)) =
                head.first().and_then(|request| answer(request.split([' ', '?']).nth(1)?))
            {
                let _ = write!(stream, "HTTP/1.1 {code} -\r\nConnection: close\r\n\r\n{body}");
            }
        }
    });
    folder
}

fn refusal(code: u16, message: &str) -> Option<(u16, Value)> {
    Some((code, json!({"kind": "Status", "status": "Failure", "code": code, "message": message})))
}

#[track_caller]
fn assert_one_line(folder: &Folder, words: &str) {
    for command in COMMANDS {
        let ran = folder.muster(&format!("{command} resnte")).exits(1).says(words);
        assert_eq!((ran.out.len(), ran.err.lines().count()), (0, 1), "{ran:?}");
    }
}

#[test]
fn each_way_to_miss_a_job_gets_one_line_that_says_what_to_do() {
    assert_one_line(&Folder::new(), "set KUBECONFIG");
    assert_one_line(&served(|_| None), "cannot reach the cluster at http://127.0.0.1:");
    assert_one_line(&served(|_| refusal(401, "Unauthorized")), "log in again");
    assert_one_line(&served(|_| refusal(403, "User \"a\" cannot get it")), "cannot get it: ask an admin");
    assert_one_line(&served(|_| refusal(404, "not found")), "install muster's chart");
    let others = served(|path| match path.ends_with("/trainingjobs") {
        true => Some((200, json!({"metadata": {}, "items": [{"metadata": {"name": "resnet"}}]}))),
        false => refusal(404, "not found"),
    });
    assert_one_line(&others, "there is no job resnte in namespace team: did you mean resnet?");
    others.muster("-n other status tj/bert").exits(1).says("no job bert in namespace other");
    others.muster("status bert --context there").exits(1).says("there");
    others.muster("status ../secrets").exits(2).says("a job's name has");
}

#[test]
fn wait_does_not_take_the_last_runs_end_for_this_ones() {
    let folder = served(|path| {
        let status = json!({"phase": "Succeeded", "observedGeneration": 1});
        let metadata = match path.rsplit('/').next()? {
            "done" => json!({"generation": 1}),
            "edited" => json!({"generation": 2}),
            "restarted" => json!({"generation": 1, "annotations": {"muster.dev/restart": "now"}}),
            _ => return None,
        };
        Some((200, json!({"metadata": metadata, "spec": {"image": "i"}, "status": status})))
    });
    folder.muster("wait done --timeout 0s").exits(0).says("Succeeded");
    folder.muster("wait edited --timeout 0s").exits(124).says("has not seen the last change");
    folder.muster("wait restarted --timeout 0s").exits(124);
    folder.muster("wait done --timeout 5").exits(2).says("with a unit");
}
