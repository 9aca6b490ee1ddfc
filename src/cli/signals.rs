//! The signals by which a user ends a command.

use std::io;

use futures::future::select_all;
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::client::failure_code;

/// From when it is made, these no longer end the process.
pub struct Signals(Vec<(SignalKind, Signal)>);

impl Signals {
    pub fn catch() -> io::Result<Self> {
        // A handler would undo `nohup`.
        let hangup = (!crate::process::ignores_hangups()).then(SignalKind::hangup);
        let kinds = [SignalKind::interrupt(), SignalKind::terminate()].into_iter().chain(hangup);
        kinds.map(|kind| Ok((kind, signal(kind)?))).collect::<io::Result<_>>().map(Self)
    }

    pub async fn next(&mut self) -> SignalKind {
        let (_, index, _) = select_all(self.0.iter_mut().map(|(_, signal)| Box::pin(signal.recv()))).await;
        self.0[index].0
    }
}

/// What a shell reports for a process that a signal has ended.
pub fn exit_code(signal: SignalKind) -> u8 {
    failure_code(Some(128 + signal.as_raw_value()))
}
