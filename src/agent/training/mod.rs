//! Learns the step and the metrics from a program that was not written for muster.
//!
//! The [`monitor`] collects a replica's output, posts and metrics file. [`parse`] turns each line into a [`Reading`],
//! the [`tracker`] joins one replica's readings into a sample, and the leader's [`board`] joins the replicas' samples.

mod board;
mod catching_up;
mod monitor;
mod parse;
#[cfg(test)]
mod tests;
mod tracker;

pub use board::Board;
pub use catching_up::CatchingUp;
pub use monitor::{Monitor, Progress};

use crate::protocol::Source;

/// What one line or one post says, which may be nothing.
#[derive(Debug, Default)]
struct Reading {
    count: Option<Count>,
    epoch: Option<f64>,
    /// A value that cannot be read is absent, and withdraws the one before it.
    metrics: Vec<(String, Option<String>)>,
    /// Which of `metrics` is an evaluation's value of the tracked metric.
    evaluated: Option<String>,
    /// Where the metrics come from.
    source: Source,
}

#[derive(Clone, Copy, Debug)]
struct Count {
    source: Source,
    /// Absent if the training has moved, but its step cannot be known.
    step: Option<u64>,
    total: Option<u64>,
}
