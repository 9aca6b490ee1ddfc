//! The operator, as its chart installs it, on a real cluster.

#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

#[path = "../../support/mod.rs"]
mod support;

mod harness;
mod refusals;
mod training;
mod values;
