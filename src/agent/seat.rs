//! A new place for a pod that exists: a spare's first, or a replica's after a resize.
//!
//! The agent takes it by running itself again in the same process, so that nothing of the old gang is left over.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result};
use tokio::time::sleep;

use super::coordination::Past;
use super::settings::{SEAT_FILE, Seat, Settings, create_parent};
use crate::protocol::{ASSIGNMENT_FILE, Assignment, REPLICA_VARIABLE, Sample};

const POLL_PERIOD: Duration = Duration::from_millis(50);

/// Waits until the pod has a later place than its present one.
pub async fn await_assignment(settings: &Settings) -> Assignment {
    let seating = settings.orders.replacements.seating;
    let is_later =
        |given: &Assignment| settings.is_waiting_spare() || given.orders.replacements.seating > seating;
    let mut seen = None;
    // Outside a pod there is no such file.
    while let Ok(modified) =
        fs::metadata(settings.given_path(ASSIGNMENT_FILE)).and_then(|file| file.modified())
    {
        if seen.replace(modified) != Some(modified)
            && let Some(assignment) = read(settings).filter(is_later)
        {
            return assignment;
        }
        sleep(POLL_PERIOD).await;
    }
    std::future::pending().await
}

fn read(settings: &Settings) -> Option<Assignment> {
    serde_json::from_slice(&fs::read(settings.given_path(ASSIGNMENT_FILE)).ok()?).ok()
}

/// Does not return if it works.
pub fn take(settings: &Settings, assignment: Assignment, past: Past, sample: Sample) -> Result<u8> {
    let mut agent = Command::new(env::current_exe()?);
    agent.arg("run").envs(&assignment.env).env(REPLICA_VARIABLE, assignment.replica.to_string());
    let (path, seat) = (settings.path(SEAT_FILE), serde_json::to_vec(&Seat { assignment, past, sample })?);
    create_parent(&path)
        .and_then(|()| fs::write(&path, seat))
        .with_context(|| format!("cannot write {}", path.display()))?;
    Err(agent.exec()).context("cannot run the agent again")
}
