//! Waits for the devices of the start before to come free, as far as that shows without a vendor's library.

use std::path::PathBuf;
use std::time::Duration;

use rustix::process::Pid;
use tokio::time::{Instant, sleep};

use crate::agent::output::Log;
use crate::agent::processes::open_files;
use crate::process;

/// Whatever holds a device for longer is not about to let go, and may not be in the ranks' way at all.
const PATIENCE: Duration = Duration::from_secs(30);

/// The ranks and their descendants are gone by now, but a process that `kubectl exec` started may not be.
pub async fn await_free(prefixes: &[String], log: &Log, on_wait: impl FnOnce()) {
    let Some((pid, device)) = holder(prefixes) else { return };
    on_wait();
    log.say(format_args!(
        "waiting up to {} s for process {pid} to close {}",
        PATIENCE.as_secs(),
        device.display()
    ));
    let deadline = Instant::now() + PATIENCE;
    while Instant::now() < deadline && holder(prefixes).is_some() {
        sleep(Duration::from_millis(100)).await;
    }
}

/// A process that has one of the devices' files open, and that file.
fn holder(prefixes: &[String]) -> Option<(Pid, PathBuf)> {
    if prefixes.is_empty() {
        return None;
    }
    let is_device = |file: &PathBuf| prefixes.iter().any(|prefix| file.to_string_lossy().starts_with(prefix));
    process::all().iter().find_map(|process| Some((process.pid, open_files(process.pid).find(is_device)?)))
}
