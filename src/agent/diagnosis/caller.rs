//! `muster-agent stacks`, which `muster stacks` runs in replica 0, and the socket on which it asks the leader.
//!
//! Only a process of the pod can reach the socket, so the right to `pods/exec` decides who sees the stacks.

use std::future::pending;
use std::io::Write;

use anyhow::{Context, Result, ensure};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::task::spawn_local;

use crate::agent::net::local;
use crate::agent::pod::Settings;
use crate::protocol::{HOME, ROOT_VARIABLE, Stacks};

const SOCKET_FILE: &str = "stacks.sock";

/// Those who wait for the gang's stacks.
pub struct Callers {
    listener: Option<UnixListener>,
    waiting: Vec<UnixStream>,
}

impl Callers {
    /// The training goes on even if the socket cannot be made.
    pub fn listen(settings: &Settings) -> Self {
        Self { listener: local::listen(&settings.path(HOME), SOCKET_FILE).ok(), waiting: Vec::new() }
    }

    /// Waits for the next, and says whether it could be accepted.
    pub async fn accept(&mut self) -> bool {
        let Some(listener) = &self.listener else { return pending().await };
        listener.accept().await.map(|(caller, _)| self.waiting.push(caller)).is_ok()
    }

    pub fn answer(&mut self, stacks: &Stacks) {
        for mut caller in self.waiting.drain(..) {
            let json = serde_json::to_vec(stacks).unwrap_or_default();
            spawn_local(async move { caller.write_all(&json).await });
        }
    }
}

/// Prints the gang's stacks as JSON.
pub async fn print() -> Result<u8> {
    let home = std::env::var(ROOT_VARIABLE).unwrap_or_default() + HOME;
    let mut leader = local::connect(home.as_ref(), SOCKET_FILE).context("cannot reach replica 0's agent")?;
    let mut json = Vec::new();
    leader.read_to_end(&mut json).await?;
    ensure!(!json.is_empty(), "the gang has stopped");
    std::io::stdout().write_all(&json)?;
    Ok(0)
}
