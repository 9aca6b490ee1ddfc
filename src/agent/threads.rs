//! The agent's threads. Whatever may wait for a file or use much CPU time stays off the one that keeps the lease.

use std::{io, thread};

use tokio::runtime::{Builder, Runtime};
use tokio::sync::oneshot;
use tokio::task::LocalSet;

pub fn runtime() -> io::Result<Runtime> {
    Builder::new_current_thread().enable_all().build()
}

pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    thread::Builder::new().name(name.into()).spawn(work).map(drop)
}

/// Starts a thread with an event loop of its own.
pub fn spawn_async(name: &str, work: impl AsyncFnOnce() + Send + 'static) -> io::Result<()> {
    let runtime = runtime()?;
    spawn(name, move || LocalSet::new().block_on(&runtime, work()))
}

/// Does one piece of work on a new thread. There is no result if it panics, or if the pod may have no more threads.
pub async fn run<T: Send + 'static>(name: &str, work: impl FnOnce() -> T + Send + 'static) -> Option<T> {
    let (sender, receiver) = oneshot::channel();
    spawn(name, move || drop(sender.send(work()))).ok()?;
    receiver.await.ok()
}
