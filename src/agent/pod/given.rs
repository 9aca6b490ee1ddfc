//! Follows the files through which the operator changes a running pod: its policy, and its place in the gang.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use futures::future::OptionFuture;
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use serde::de::DeserializeOwned;
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;

use super::settings::Settings;
use crate::agent::threads;
use crate::protocol::{ASSIGNMENT_FILE, Assignment, GIVEN, POLICY_FILE};

/// How often the files are read anyway: inotify may be used up on the node, or miss changes in a sandboxed pod.
const RECHECK_PERIOD: Duration = Duration::from_secs(1);

/// Keeps the settings' policy current, and looks out for a new place.
pub fn follow(settings: Arc<Settings>) -> io::Result<()> {
    // Only an assignment is urgent, and a watch makes the agent's exit take some milliseconds longer.
    let urgent = settings.given_path(ASSIGNMENT_FILE).exists().then(|| settings.path(GIVEN));
    let read_files = move || {
        if let Some(edited) = read(&settings, POLICY_FILE) {
            settings.policy.send_replace(edited);
        }
        let resize_count = settings.orders.replacements.resize_count;
        if let Some(given) = read::<Assignment>(&settings, ASSIGNMENT_FILE)
            && (settings.is_waiting_spare() || given.orders.replacements.resize_count > resize_count)
        {
            settings.new_place.send_replace(Some(given));
        }
    };
    // The first read may block this thread, which has no lease to keep yet.
    read_files();
    threads::spawn_async("given-files", async move || {
        let mut events = urgent.and_then(|folder| watch_folder(&folder).ok());
        loop {
            read_files();
            let mut unused = [0; 4096];
            tokio::select! {
                Some(Ok(_)) = OptionFuture::from(events.as_mut().map(|events| events.read(&mut unused))) => {}
                () = tokio::time::sleep(RECHECK_PERIOD) => {}
            }
        }
    })
}

/// The kubelet changes all of a volume's files at once, by renaming a link in its folder.
fn watch_folder(folder: &Path) -> io::Result<pipe::Receiver> {
    let events = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
    inotify::add_watch(&events, folder, WatchFlags::MOVED_TO)?;
    // Events are read as bytes are from a pipe.
    pipe::Receiver::from_owned_fd_unchecked(events)
}

fn read<T: DeserializeOwned>(settings: &Settings, name: &str) -> Option<T> {
    serde_json::from_slice(&fs::read(settings.given_path(name)).ok()?).ok()
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn an_update_by_the_kubelet_wakes_the_watch_and_a_read_does_not() {
        let folder = tempfile::tempdir().unwrap();
        let path = |name| folder.path().join(name);
        fs::write(path("old"), "").unwrap();
        let mut events = watch_folder(folder.path()).unwrap();

        fs::read(path("old")).unwrap();
        std::os::unix::fs::symlink("new", path("..data_tmp")).unwrap();
        tokio::task::yield_now().await;
        assert!(events.read(&mut [0; 4096]).now_or_never().is_none());

        fs::rename(path("..data_tmp"), path("..data")).unwrap();
        tokio::time::timeout(Duration::from_secs(60), events.read(&mut [0; 4096])).await.unwrap().unwrap();
    }
}
