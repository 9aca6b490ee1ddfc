//! A new place for a pod that exists: a spare's first, or a replica's after a resize.
//!
//! The agent takes it by running itself again in the same process, so that nothing of the old gang is left over.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};

use super::settings::{SAVED_ASSIGNMENT_FILE, SavedAssignment, Settings, create_parent};
use crate::agent::coordination::Past;
use crate::protocol::{REPLICA_VARIABLE, Sample};

/// Does not return if it works.
pub fn take(settings: &Settings, past: Past, sample: Sample) -> Result<u8> {
    // The ranks may have saved for so long that another resize has come. The pod skips the size between.
    let assignment = settings.new_place.borrow().clone().context("the pod has no new place")?;
    let mut agent = Command::new(env::current_exe()?);
    agent.arg("run").envs(&assignment.env).env(REPLICA_VARIABLE, assignment.replica.to_string());
    let path = settings.path(SAVED_ASSIGNMENT_FILE);
    let json = serde_json::to_vec(&SavedAssignment { assignment, past, sample })?;
    create_parent(&path)
        .and_then(|()| fs::write(&path, json))
        .with_context(|| format!("cannot write {}", path.display()))?;
    Err(agent.exec()).context("cannot run the agent again")
}
