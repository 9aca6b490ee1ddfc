//! What the end-to-end suites share. `docs/testing.md` shows how to write a test with it.

// Each suite uses only a part.
#![allow(dead_code, unused_imports)]

pub mod cluster;
pub mod command_line;
mod job;
mod manifest;
#[path = "../../tests/cli/page.rs"]
pub mod page;
#[path = "../../tests/cli/ran.rs"]
mod ran;
mod script;
mod test;

use std::thread::sleep;
use std::time::{Duration, Instant};

pub use job::Job;
pub use manifest::{BASE_IMAGE, Manifest, STATIC_IMAGE};
pub use ran::Ran;
use serde_json::Value;
pub use test::Test;

/// Long enough for a dead node to be noticed on a busy machine. `MUSTER_TEST_PATIENCE` sets other seconds.
fn patience() -> Duration {
    Duration::from_secs(std::env::var("MUSTER_TEST_PATIENCE").map_or(300, |seconds| seconds.parse().unwrap()))
}

/// Polls until `probe` gives a value.
#[track_caller]
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + patience();
    loop {
        if let Some(value) = probe() {
            return value;
        }
        assert!(Instant::now() < deadline, "timed out waiting for {what}");
        sleep(Duration::from_millis(250));
    }
}

/// Polls until `holds` is true.
#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    wait_for(what, || holds().then_some(()));
}

/// A JSON string, or nothing where the field is absent.
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// A JSON list, or nothing where the field is absent.
pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// An object's name.
pub fn name(object: &Value) -> &str {
    text(&object["metadata"]["name"])
}

/// A pod's main container.
pub fn trainer(pod: &Value) -> &Value {
    items(&pod["spec"]["containers"]).iter().find(|container| container["name"] == "trainer").unwrap()
}

/// Every value that a pod's main container gives this variable.
pub fn variable<'a>(pod: &'a Value, name: &str) -> Vec<&'a str> {
    let entries = items(&trainer(pod)["env"]).iter().filter(|entry| entry["name"] == name);
    entries.map(|entry| text(&entry["value"])).collect()
}
