//! A process's arguments and variables. They are in its own memory, so reading them waits if it is in a page fault.

use std::fs;
use std::sync::mpsc;
use std::time::Duration;

use rustix::process::Pid;

use crate::agent::threads;

/// One process that a disk holds up must not keep its siblings from their SIGTERM.
const PATIENCE: Duration = Duration::from_secs(2);

pub fn arguments(process: Pid) -> Vec<String> {
    read(process, "cmdline")
}

/// As they were when it started.
pub fn variables(process: Pid) -> Vec<(String, String)> {
    let split = |entry: String| entry.split_once('=').map(|(name, value)| (name.into(), value.into()));
    read(process, "environ").into_iter().filter_map(split).collect()
}

pub fn has_variable(process: Pid, name: &str) -> bool {
    variables(process).iter().any(|(given, _)| given == name)
}

fn read(process: Pid, file: &str) -> Vec<String> {
    let (path, (sender, receiver)) = (format!("/proc/{process}/{file}"), mpsc::channel());
    let read = move || drop(sender.send(fs::read(path).unwrap_or_default()));
    // A pod that may have no more threads must still be stopped properly.
    threads::spawn("process-memory", read.clone()).unwrap_or_else(|_| read());
    let bytes = receiver.recv_timeout(PATIENCE).unwrap_or_default();
    String::from_utf8_lossy(&bytes).split_terminator('\0').map(String::from).collect()
}
