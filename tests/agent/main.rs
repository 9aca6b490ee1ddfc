//! Real agents on loopback, with shell scripts for ranks.
#![allow(clippy::unwrap_used, clippy::panic, reason = "a test's helpers fail by panicking")]

mod daemon;
mod driver;
mod failing;
mod fence;
mod gang;
mod grace;
mod listening;
mod locks;
mod output;
mod replacing;
mod saving;
mod stacks;
mod starting;
mod stopping;
mod success;
mod training;
