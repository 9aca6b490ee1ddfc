//! Standbys in a spare or a replacement, which does the gang's imports while it waits to join.

use std::fs;

use super::{Start, piped_command};
use crate::agent::context::Context;
use crate::agent::coordination::{Peer, Resumption};
use crate::agent::processes::{Standby, Started};
use crate::agent::python::{ImportLists, Package};
use crate::agent::system;
use crate::protocol::Command;

/// `lists` brings replica 0's. The caller drops this once the pod prepares to start.
pub async fn import_early(context: Context, lists: impl Future<Output = Option<ImportLists>>) -> Option<()> {
    let start = Start::new(context, Default::default(), 0);
    let Context { settings, children, standbys, .. } = &start.context;
    let commands = (0..start.process_count()).map(|slot| start.known_part_of_command(slot));
    let commands: Vec<_> = commands.collect::<Option<_>>().filter(|_| start.wants_standbys())?;
    let (lists, package) = (lists.await?, Package::of(settings));
    package.install(&Resumption::default()).ok()?;
    for ((slot, command), list) in (0..).zip(commands).zip(lists) {
        fs::write(package.imports_file(slot), list).ok()?;
        let (mut piped, pipes) = piped_command(&command.words, &command.env).ok()?;
        for unknown in settings.environment.keys().filter(|name| !command.env.contains_key(*name)) {
            piped.env_remove(unknown);
        }
        let standby = Standby::spawn(children, Started::Early(command), (piped, pipes)).ok()?;
        standbys.waiting.borrow_mut().insert(slot, standby);
    }
    Some(())
}

impl Start {
    /// What two different guesses at the gang, the start's number and a spare's place have in common.
    fn known_part_of_command(&self, slot: u32) -> Option<Command> {
        let settings = &self.context.settings;
        let [one, other] = [0, 1].map(|guess| {
            let peer = Peer { address: format!("192.0.2.{guess}"), ..Peer::default() };
            let mut facts =
                system::facts(settings, &vec![peer; settings.orders.rendezvous.replicas as usize], guess);
            // A spare opens another port when it takes its place.
            facts.progress_url = format!("{}{guess}", self.facts.progress_url);
            let replica = if settings.is_waiting_spare() { guess } else { settings.replica };
            self.command(&facts.at(replica, slot, settings.slots())).ok().map(|it| self.with_inherited(&it))
        });
        let (mut command, other) = (one?, other?);
        command.env.retain(|name, value| other.env.get(name) == Some(value));
        self.ask_for_imports(&mut command, slot);
        (command.words == other.words && self.is_python(&command)).then_some(command)
    }
}
