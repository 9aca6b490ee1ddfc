//! Follows the manual's tasks that need no cluster. `e2e/tests/cluster/tasks.rs` has the others.

use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use crate::page::Page;
use crate::support::{Folder, MUSTER, Ran};

/// Someone at a shell, in a folder with the page's files.
struct Reader {
    page: Page,
    folder: Folder,
}

impl Reader {
    fn of(task: &str) -> Self {
        let (page, folder) = (Page::read(&format!("tasks/{task}")), Folder::new());
        page.files.iter().for_each(|(name, content)| folder.write(name, content));
        Self { page, folder }
    }

    /// Runs the page's next commands, which must succeed and print these phrases.
    #[track_caller]
    fn run(&mut self, words: &str, phrases: &[&str]) -> Ran {
        let (step, folder) = (self.page.take(words), self.folder.0.path());
        let programs = Path::new(MUSTER).parent().unwrap().display();
        let mut shell = Command::new("bash");
        shell.args(["-euo", "pipefail", "-c", &step.script]).current_dir(folder).env_clear();
        shell.env("PATH", format!("{programs}:{}", std::env::var("PATH").unwrap())).env("HOME", folder);
        step.printed(Ran::from(shell.output().unwrap()).exits(0), phrases)
    }
}

fn spec(yaml: &str) -> Value {
    serde_saphyr::from_str::<Value>(yaml).unwrap()["spec"].take()
}

#[test]
fn share_settings() {
    let mut reader = Reader::of("share-settings");

    let merged = spec(&reader.run("--set lr", &["name: finetune-"]).out);
    assert_eq!(merged["accelerator"], json!({"type": "GPU", "count": 2, "model": "Tesla-T4"}));
    assert_eq!(
        merged["env"],
        json!([{"name": "HF_HOME", "value": "/data/cache"}, {"name": "NCCL_DEBUG", "value": "INFO"}])
    );
    assert_eq!(merged["hyperparameters"], json!({"epochs": 3, "lr": 0.0001}));
    assert_eq!(merged["replicas"], 4);

    let bare = spec(&reader.run("=null", &[]).out);
    assert!(bare["env"].is_null() && bare["volumes"].is_array(), "{bare}");
}

#[test]
fn move_from_kubeflow() {
    let mut reader = Reader::of("move-from-kubeflow");

    reader.run("convert -f pytorchjob.yaml", &[]);
    let converted = spec(&reader.folder.read("job.yaml"));
    assert_eq!([&converted["replicas"], &converted["failurePolicy"]["maxRestarts"]], [3, 5]);
    assert_eq!(converted["successPolicy"], "RankZero");
    reader.run("muster run", &["[rank 0] pod 0 of 3", "[rank 1] pod 1 of 3", "[rank 2] pod 2 of 3"]);
    reader.run("jobset.yaml", &["# lm: PerPod, 2 replicas, 2 processes", "[rank 1] python3 train.py"]);
}
