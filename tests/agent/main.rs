//! Real agents on loopback, with shell scripts for ranks.
#![allow(clippy::unwrap_used, clippy::panic, reason = "a test's helpers fail by panicking")]

mod daemon;
mod driver;
mod failing;
mod gang;
mod listening;
mod locks;
mod output;
mod replacing;
mod saving;
mod stacks;
mod starting;
mod stopping;
mod training;
