//! A Kubernetes operator for distributed training. The [`api`] module is the whole public interface.

#![cfg_attr(not(target_os = "linux"), allow(dead_code, unused_imports, reason = "the agent is left out"))]

#[cfg(target_os = "linux")]
mod agent;
pub mod api;
mod cli;
mod client;
mod code;
mod digest;
mod json;
mod lifecycle;
mod object;
mod operator;
mod plan;
mod process;
mod protocol;
mod python_repr;
mod quantity;
mod render;
mod scheduling;
mod stored;
mod suggest;
mod sweep;
mod terminal_text;

#[cfg(target_os = "linux")]
#[doc(hidden)]
pub use agent::main as agent_main;
#[doc(hidden)]
pub use cli::main as cli_main;
