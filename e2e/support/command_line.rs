//! Runs `muster` on the cluster's network, in a test's namespace and folder.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use super::cluster::{self, ROOT};
use super::{Ran, Test, wait_for, wait_until};

pub const MUSTER: &str = env!("CARGO_BIN_EXE_muster");

/// A command under way, whose output goes to files.
pub struct Running {
    pub child: Child,
    out: PathBuf,
}

/// The namespace is given before any `--`.
pub fn start(test: &Test, words: &[&str]) -> Running {
    let (own, passed_on) = words.split_at(words.iter().position(|word| *word == "--").unwrap_or(words.len()));
    start_exactly(test, &[own, &["-n", &test.namespace], passed_on].concat())
}

/// No namespace is added.
pub fn start_exactly(test: &Test, words: &[&str]) -> Running {
    let out = test.folder.join(format!("{:x}.out", fastrand::u64(..)));
    let mut command = Command::new(format!("{ROOT}/e2e/cluster"));
    command.arg("exec").args(words);
    command.current_dir(&test.folder).stdin(Stdio::piped());
    command.stdout(File::create(&out).unwrap()).stderr(File::create(out.with_extension("err")).unwrap());
    Running { child: command.spawn().unwrap(), out }
}

/// The arguments are split as by a shell.
pub fn start_muster(test: &Test, arguments: &str) -> Running {
    let arguments = shlex::split(arguments).unwrap();
    start(test, &Vec::from_iter([MUSTER].into_iter().chain(arguments.iter().map(String::as_str))))
}

#[track_caller]
pub fn muster(test: &Test, arguments: &str, code: i32) -> Ran {
    start_muster(test, arguments).exits(code)
}

/// The flag by which a command acts as the namespace's default service account, which may do nothing at first.
pub fn kubeconfig_of_account(test: &Test) -> String {
    let config = cluster::run(&["kubectl", "config", "view", "--minify", "--flatten", "-o", "json"]);
    let mut config: Value = serde_json::from_str(&config).unwrap();
    config["users"][0]["user"] = json!({"token": test.kubectl(&["create", "token", "default"]).trim()});
    test.write("account", &config.to_string());
    "--kubeconfig account".into()
}

impl Running {
    pub fn out(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.out).unwrap()).into()
    }

    fn err(&self) -> String {
        fs::read_to_string(self.out.with_extension("err")).unwrap()
    }

    /// Waits for these words on either stream.
    #[track_caller]
    pub fn prints(&self, words: &str) {
        wait_until(words, || self.out().contains(words) || self.err().contains(words));
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    #[track_caller]
    pub fn ends(mut self) -> Ran {
        let status = wait_for("the command to end", || self.child.try_wait().unwrap());
        Ran { code: status.code(), out: self.out(), err: self.err() }
    }

    #[track_caller]
    pub fn exits(self, code: i32) -> Ran {
        self.ends().exits(code)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
    }
}
