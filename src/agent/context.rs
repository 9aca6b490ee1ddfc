//! What the executor's tasks share, from before its first start until it exits.

use std::rc::Rc;
use std::sync::Arc;

use super::coordination::{Input, failure};
use super::gang::Fence;
use super::output::{Archive, Log};
use super::pod::Settings;
use super::processes::Children;
use super::start::Standbys;
use super::training::Monitor;
use crate::protocol::{Cause, Command, Environment, Facts, Failure, Launch};

/// The way to this replica's member.
pub type Inputs = tokio::sync::mpsc::UnboundedSender<Input>;

#[derive(Clone)]
pub struct Context {
    pub settings: Arc<Settings>,
    pub log: Log,
    pub archive: Option<Archive>,
    pub monitor: Rc<Monitor>,
    pub children: Rc<Children>,
    pub standbys: Rc<Standbys>,
    pub inputs: Inputs,
    pub fence: Arc<Fence>,
}

impl Context {
    pub fn input(&self, input: Input) {
        self.inputs.send(input).ok();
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
