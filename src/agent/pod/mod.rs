//! The agent's own pod: what it was given, how it gets ready, and how it takes a new place in the gang.

pub mod assignment;
pub mod given;
mod settings;
pub mod setup;

pub use settings::{Settings, create_parent, environment};
