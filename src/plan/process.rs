//! The words and variables that each of a plan's processes will get.

use super::Plan;
use crate::protocol::{Command, Environment, Facts, Launch, Layout, ResolveError, Text, Variable};

impl Plan {
    pub fn layout(&self) -> Layout {
        Layout::new(self.work.slots)
    }

    /// The variables of a replica's container as the kubelet would set them, less those from `valueFrom`.
    /// The agent resolves its work over these.
    pub fn container_environment(&self, facts: &Facts) -> Result<Environment, ResolveError> {
        let launch = Launch { command: Vec::new(), env: self.container_variables().collect() };
        Ok(launch.resolve(facts, &Environment::new())?.env)
    }

    pub(super) fn container_variables(&self) -> impl Iterator<Item = Variable> {
        let user = self.container.env.iter().filter(|given| given.value_from.is_none());
        let user = user
            .map(|given| Variable::new(&given.name, Text::user(given.value.as_deref().unwrap_or_default())));
        self.container.wiring.iter().cloned().chain(user)
    }

    /// One process of a replica, with all the variables that the job gives it.
    pub fn process(&self, launch: &Launch, facts: &Facts) -> Result<Command, ResolveError> {
        let mut env = self.container_environment(&facts.at(facts.replica, 0, self.work.slots))?;
        let command = launch.resolve(facts, &env)?;
        env.extend(command.env);
        Ok(Command { words: command.words, env })
    }
}
