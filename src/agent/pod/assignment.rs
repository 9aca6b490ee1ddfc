//! A new place for a pod that exists: a spare's first, or a replica's after a resize.
//!
//! The agent takes it by running itself again in the same process, so that nothing of the old gang is left over.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};

use super::settings::{SAVED_ASSIGNMENT_FILE, SavedAssignment, Settings, create_parent};
use crate::agent::coordination::Past;
use crate::protocol::{Assignment, REPLICA_VARIABLE, Sample};

/// Does not return if it works.
pub fn take(settings: &Settings, assignment: Assignment, past: Past, sample: Sample) -> Result<u8> {
    let mut agent = Command::new(env::current_exe()?);
    agent.arg("run").envs(&assignment.env).env(REPLICA_VARIABLE, assignment.replica.to_string());
    let (path, json) = (
        settings.path(SAVED_ASSIGNMENT_FILE),
        serde_json::to_vec(&SavedAssignment { assignment, past, sample })?,
    );
    create_parent(&path)
        .and_then(|()| fs::write(&path, json))
        .with_context(|| format!("cannot write {}", path.display()))?;
    Err(agent.exec()).context("cannot run the agent again")
}
