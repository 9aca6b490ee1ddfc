//! Learns the step and the metrics from a program that was not written for muster.
//!
//! A [`scanner`] cuts a process's output into lines, and a [`reader`] finds the steps and metrics in them. The
//! [`file`] and the [`endpoint`] give [`named`] values. A [`tracker`] joins one replica's readings, and the leader's
//! [`board`] joins the replicas'. The [`monitor`] only keeps a [`backlog`], which the [`readers`] work through on
//! another thread, within a [`budget`].

mod backlog;
mod bar;
mod board;
mod budget;
mod endpoint;
mod file;
mod line;
mod monitor;
mod named;
mod numbers;
#[cfg(test)]
mod odd_numbers;
mod pace;
mod pairs;
mod patterns;
mod reader;
mod readers;
mod scanner;
mod stages;
#[cfg(test)]
mod tests;
mod tracker;
mod wanted;

pub use board::Board;
pub use monitor::{Monitor, Progress};

use crate::protocol::{Source, Update};

/// What one line or one post says.
#[derive(Debug, Default)]
struct Reading {
    count: Option<Count>,
    epoch: Option<f64>,
    /// A value that cannot be read is absent, and withdraws the one before it.
    metrics: Vec<(String, Option<String>)>,
    /// The name among them of an evaluation's value of the metric that the user has named.
    evaluated: Option<String>,
    /// That of the metrics.
    source: Source,
}

#[derive(Clone, Copy, Debug)]
struct Count {
    source: Source,
    /// Absent if the training has moved, but its step cannot be known.
    step: Option<u64>,
    total: Option<u64>,
}
