//! Waits for the devices of the start before to come free, as far as that shows without a vendor's library.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::agent::log::Log;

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
fn holder(prefixes: &[String]) -> Option<(u32, PathBuf)> {
    if prefixes.is_empty() {
        return None;
    }
    let entries = |folder: &Path| fs::read_dir(folder).into_iter().flatten().flatten();
    let is_device = |file: &PathBuf| prefixes.iter().any(|prefix| file.to_string_lossy().starts_with(prefix));
    entries(Path::new("/proc")).find_map(|process| {
        let pid = process.file_name().to_str()?.parse().ok()?;
        let mut open = entries(&process.path().join("fd")).filter_map(|link| fs::read_link(link.path()).ok());
        Some((pid, open.find(is_device)?))
    })
}
