//! The commands show the jobs and sweeps that each release's operator left in a cluster.

use std::fmt::Write;
use std::fs;
use std::path::Path;

use regex::Regex;
use serde_json::{Value, json};

use crate::cluster::{refusal, served_by};
use crate::support::{Folder, ROOT};

/// A cluster that has these objects. Each pod's log is its name.
fn cluster(objects: Vec<Value>) -> Folder {
    served_by(move |_, path| {
        let of = |resource: &str| {
            let is_of = |object: &&Value| object["kind"].as_str().unwrap().to_lowercase() + "s" == resource;
            Vec::from_iter(objects.iter().filter(is_of))
        };
        match Vec::from_iter(path.split('/').skip_while(|part| *part != "team").skip(1))[..] {
            [resource] => Some((200, json!({"metadata": {}, "items": of(resource)}))),
            [resource, name] => match of(resource).into_iter().find(|it| it["metadata"]["name"] == name) {
                Some(object) => Some((200, object.clone())),
                None => refusal(404, "not found"),
            },
            ["pods", name, "log"] => Some((200, json!(name))),
            _ => None,
        }
    })
}

/// What the commands say of the job or sweep on a file's first line, less the figures that change with the time.
fn shown(file: &Path) -> String {
    let objects: Vec<Value> =
        fs::read_to_string(file).unwrap().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let (first, cluster) = (objects[0].clone(), cluster(objects));
    let name = first["metadata"]["name"].as_str().unwrap();

    let facts = cluster.muster(&format!("status {name} -o json")).exits(0).out;
    let (facts, phase) = (serde_json::from_str::<Value>(&facts).unwrap(), &first["status"]["phase"]);
    assert_eq!((&facts["status"]["phase"], facts["status"].get("progress")), (phase, None));
    cluster.muster("list").exits(0).says(name).says(phase.as_str().unwrap());

    let screen = cluster.muster(&format!("status {name}")).exits(0).out;
    let waited = cluster.muster(&format!("wait {name} --timeout 0s")).code.unwrap();
    let logs = cluster.muster(&format!("logs {name}")).out;
    let screen = Regex::new(r"(?m)^(Age|Time) .*\n").unwrap().replace_all(&screen, "");
    let screen = Regex::new(r"\d+[dhms](\d+[hms])? ago").unwrap().replace_all(&screen, "some time ago");
    format!("{screen}wait exits {waited}\n{logs}")
}

#[test]
fn a_job_or_a_sweep_in_any_phase_is_shown_as_before() {
    for commit in include_str!("../../releases.txt").lines() {
        let folder = Path::new(ROOT).join("tests/releases").join(&commit[..7]).join("phases");
        let mut files = Vec::from_iter(fs::read_dir(folder).unwrap().map(|file| file.unwrap().path()));
        files.sort();
        let mut all = String::new();
        for file in files {
            writeln!(all, "==== {}\n{}", file.file_stem().unwrap().display(), shown(&file)).unwrap();
        }
        insta::assert_snapshot!(&commit[..7], all);
    }
}
