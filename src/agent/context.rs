//! What the agent's tasks share, from before its first start until it exits.

use std::rc::Rc;

use tokio::sync::mpsc;

use super::archive::Archive;
use super::coordination::{Input, failure};
use super::log::Log;
use super::processes::Children;
use super::settings::Settings;
use super::sidecars::SidecarPorts;
use super::training::Monitor;
use crate::protocol::{Cause, Command, Environment, Facts, Failure, Launch};

#[derive(Clone)]
pub struct Context {
    pub settings: Rc<Settings>,
    pub log: Log,
    pub archive: Option<Archive>,
    pub monitor: Rc<Monitor>,
    pub children: Rc<Children>,
    pub sidecar_ports: Rc<SidecarPorts>,
    /// To this replica's member.
    pub inputs: mpsc::UnboundedSender<Input>,
}

impl Context {
    pub fn input(&self, input: Input) {
        self.inputs.send(input).ok();
    }

    /// Waits for the output to be written, before the agent exits or runs itself again.
    pub async fn flush(&self) {
        self.log.flush().await;
        if let Some(archive) = &self.archive {
            archive.flush().await;
        }
    }

    pub fn resolve(
        &self,
        launch: &Launch,
        facts: &Facts,
        inherited: &Environment,
    ) -> Result<Command, Failure> {
        launch.resolve(facts, inherited).map_err(|error| self.setup_failure(&error.into()))
    }

    pub fn setup_failure(&self, error: &anyhow::Error) -> Failure {
        failure(Cause::Setup, self.settings.replica, format!("{error:#}"))
    }
}
