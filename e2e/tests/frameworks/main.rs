//! Real frameworks in pods. Each test asserts what only a real collective can give.

#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

#[path = "../../support/mod.rs"]
mod support;

mod disconnected;
mod driver;
mod elastic;
mod hangs;
mod jax_tensorflow;
mod mpi;
mod poprun;
mod progress;
mod pytorch;
mod ray;
mod resuming;
mod sagemaker;
mod saving;
mod tpu;
mod xla;
