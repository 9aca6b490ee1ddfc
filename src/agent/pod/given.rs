//! Follows the files through which the operator changes a running pod: its policy, and its place in the gang.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};
use std::{fs, io};

use serde::de::DeserializeOwned;
use tokio::sync::watch;

use super::settings::Settings;
use crate::agent::threads;
use crate::protocol::{ASSIGNMENT_FILE, Assignment, POLICY_FILE};

const POLL_PERIOD: Duration = Duration::from_millis(50);

pub struct Assignments(watch::Receiver<Option<Assignment>>);

impl Assignments {
    /// Waits until the pod has a later place than its present one.
    pub async fn next(&mut self) -> Option<Assignment> {
        self.0.wait_for(Option::is_some).await.ok()?.clone()
    }
}

/// Keeps the settings' policy current, and looks out for a new place.
pub fn follow(settings: Arc<Settings>) -> io::Result<Assignments> {
    let (assignments, receiver) = watch::channel(None);
    let [mut policy, mut assignment] =
        [POLICY_FILE, ASSIGNMENT_FILE].map(|name| GivenFile { path: settings.given_path(name), seen: None });
    let mut poll = move || {
        if let Some(edited) = policy.read_if_changed() {
            settings.set_policy(edited);
        }
        let resize_count = settings.orders.replacements.resize_count;
        if let Some(given) = assignment.read_if_changed::<Assignment>()
            && (settings.is_waiting_spare() || given.orders.replacements.resize_count > resize_count)
        {
            assignments.send_replace(Some(given));
        }
    };
    // There is no lease yet, so this first read may wait.
    poll();
    threads::spawn("given-files", move || {
        loop {
            std::thread::sleep(POLL_PERIOD);
            poll();
        }
    })?;
    Ok(Assignments(receiver))
}

struct GivenFile {
    path: PathBuf,
    /// Its time and length when it was last read.
    seen: Option<(SystemTime, u64)>,
}

impl GivenFile {
    /// A file that cannot be read just now is tried again at the next call.
    fn read_if_changed<T: DeserializeOwned>(&mut self) -> Option<T> {
        let file = fs::metadata(&self.path).ok()?;
        let version = Some((file.modified().ok()?, file.len()));
        if version == self.seen {
            return None;
        }
        let json = fs::read(&self.path).ok()?;
        self.seen = version;
        serde_json::from_slice(&json).ok()
    }
}
