//! What holds up a restart in place, for the job's message.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct RestartWait {
    pub replica: u32,
    pub awaited: Awaited,
    /// The port of the sidecar that is awaited.
    pub port: u16,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Awaited {
    /// A sidecar has yet to listen again.
    Sidecar,
    /// Another process has a device open.
    Device,
    /// The ranks of the last start have yet to exit.
    #[default]
    #[serde(other)]
    Ranks,
}

impl RestartWait {
    pub fn of(replica: u32, awaited: Awaited) -> Self {
        Self { replica, awaited, port: 0 }
    }
}
