//! The `muster` command as a user runs it, with no cluster.

#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

mod cluster;
mod concerns;
mod convert;
mod documents;
mod generated;
mod limits;
mod list;
mod logs;
mod page;
mod proxy;
mod ran;
mod reference;
mod releases;
mod render;
mod resuming;
mod run;
mod submit;
mod support;
mod sweep;
mod tasks;
mod validate;
mod warm;
