//! Finds what is wrong with a job's training. Nothing here does I/O.
//!
//! While the ranks run, the leader's [`Watcher`] hears each replica's pulse. Only when the gang has stopped making
//! progress does it ask for [`probing`], which reads stacks. [`watched`] has a function for each kind of concern.
//! When a rank has failed, its own agent reads the [`ending`] of its output, by the table of [`signatures`].

mod ending;
mod probing;
mod signatures;
#[cfg(test)]
mod tests;
mod watched;
mod watcher;

pub use ending::{read_ending, without_epilogue};
pub use signatures::{TOP_FRAMES, TRACEBACK};
pub use watcher::Watcher;
