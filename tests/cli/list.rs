//! `muster list`, against a stand-in for the API server.

use serde_json::{Value, json};

use crate::cluster::served;
use crate::support::Folder;

fn cluster() -> Folder {
    served(|path| {
        let job = |name: &str, day: u32, lr: f64, loss: &str| {
            let training = json!({"progress": "100%", "loss": loss, "metrics": {"loss": loss}});
            let times = ["00:00:00", "01:30:00"].map(|time| format!("2020-01-0{day}T{time}Z"));
            json!({
                "metadata": {"name": name, "namespace": "team", "creationTimestamp": times[0]},
                "spec": {"image": "i", "args": ["--epochs", "3"], "hyperparameters": {"lr": lr, "note": "\u{1b}[2J".repeat(day as usize)}},
                "status": {"phase": "Succeeded", "startTime": times[0], "completionTime": times[1], "training": training},
            })
        };
        let jobs = [job("a", 1, 0.1, "0.5"), job("b", 3, 0.2, "NaN"), job("c", 2, 1e-5, "0.25")];
        let items = if path.ends_with("/trainingjobs") { &jobs[..] } else { &[] };
        Some((200, json!({"metadata": {}, "items": items})))
    })
}

fn names(arguments: &str) -> String {
    cluster().muster(arguments).exits(0).out.lines().skip(1).map(|line| &line[..1]).collect()
}

#[test]
fn jobs_are_listed_newest_first_with_what_differs() {
    let out = cluster().muster("list").exits(0).out;
    let mut cells: Vec<_> = out.lines().nth(3).unwrap().split_whitespace().collect();
    cells.remove(2);
    assert_eq!(cells, ["a", "Succeeded", "1h30m", "100%", "0.5", "lr=0.1", r"note=\u{1b}[2J"]);
    assert_eq!(names("list"), "bca");
    assert!(cluster().muster("list -A").exits(0).out.starts_with("NAMESPACE  NAME"));

    let listed: Value = serde_json::from_str(&cluster().muster("list -o json").exits(0).out).unwrap();
    assert_eq!(
        [&listed[2]["durationSeconds"], &listed[2]["hyperparameters"]["epochs"]],
        [&json!(5400), &json!("3")]
    );
}

#[test]
fn nan_is_last_in_either_order_and_an_unknown_metric_is_answered_with_the_known() {
    assert_eq!([names("list --sort loss"), names("list --sort loss -r")], ["cab", "acb"]);
    cluster().muster("list --sort accuracy").exits(1).says("sort by loss");
}

#[test]
fn a_job_or_sweep_whose_status_cannot_be_read_is_named_and_the_others_are_listed() {
    let folder = served(|_| {
        let items = [("known", "Running"), ("newer", "Novel")]
            .map(|(name, phase)| json!({"metadata": {"name": name}, "spec": {}, "status": {"phase": phase}}));
        Some((200, json!({"metadata": {}, "items": items})))
    });
    let ran = folder.muster("list").exits(0).says("leaving out tsw/newer: cannot read the sweep's status");
    assert!(ran.err.contains("leaving out newer: cannot read the job's status"), "{ran:?}");
    assert!(
        ran.out.contains("tsw/known") && ran.out.contains("\nknown") && !ran.out.contains("newer"),
        "{ran:?}"
    );
}
