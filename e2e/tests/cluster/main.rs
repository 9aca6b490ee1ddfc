//! The operator, as its chart installs it, on a real cluster.

#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

#[path = "../../support/mod.rs"]
mod support;

mod accelerators;
mod agreement;
mod backups;
mod chart;
mod commands;
mod concerns;
mod diagnosis;
mod elastic;
mod ending;
mod entering;
mod gangs;
mod gated;
mod gitops;
mod hangs;
mod harness;
mod hyperparameters;
mod isolation;
mod kueue;
mod labels;
mod memory;
mod monitoring;
mod operator;
mod progress;
mod queues;
mod recovery;
mod refusals;
mod release;
mod replacing;
mod saving;
mod security;
mod starting;
mod submitting;
mod sweeps;
mod tasks;
mod third_party;
mod training;
mod updates;
mod upgrading;
mod values;
mod volume_claims;
