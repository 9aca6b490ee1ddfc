//! The operator, as its chart installs it, on a real cluster.

#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

#[path = "../../support/mod.rs"]
mod support;

mod agreement;
mod commands;
mod ending;
mod harness;
mod recovery;
mod refusals;
mod starting;
mod training;
mod values;
