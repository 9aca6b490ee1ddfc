//! Jobs and sweeps as their users see them: pure functions of what was read from a cluster.
//!
//! A [`Job`] and its [`Pods`] make a [`JobView`], and the agents' stacks can be added to that. Every command shows or
//! finds a job through this view, so none needs to know how the operator keeps its own state.

mod advice;
mod commands;
mod failure;
mod hyperparameters;
mod job;
mod pod;
mod progress;
mod ranks;
mod status;
mod sweep;
mod verdict;
mod view;

#[cfg(test)]
pub mod fixtures;
#[cfg(test)]
mod tests;

pub use self::commands::command_lines;
pub use self::failure::FailureView;
pub use self::hyperparameters::Hyperparameters;
pub use self::job::{Job, Pods};
pub use self::pod::{FailingSidecar, PodView};
pub use self::ranks::RankView;
pub use self::sweep::{SweepView, TrialView};
pub use self::verdict::{failure_code, phase_name};
pub use self::view::{JobView, Restarts};
pub use crate::lifecycle::{Seconds, problems, seconds};
