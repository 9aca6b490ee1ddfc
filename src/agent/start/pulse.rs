//! What a start tells the leader of its ranks' health: a pulse when there is news, and a probe when it is asked.

use std::cell::{Cell, RefCell};

use super::Start;
use crate::agent::clock::now;
use crate::agent::concerns::TRACEBACK;
use crate::agent::coordination::{Contact, Probe, Pulse, Time, ToLeader};
use crate::agent::diagnosis::{self, Reading, Subject, Surroundings, read_ranks};
use crate::agent::output::plain_text;
use crate::agent::processes::Role;
use crate::agent::threads;
use crate::protocol::StartMode;

/// How often ranks that have been found alone are looked at again.
const CONTACT_PERIOD: Time = Time::from_secs(10);

#[derive(Default)]
pub struct Health {
    last_pulse: Cell<Pulse>,
    /// When the ranks had last stepped and written, as of that pulse.
    step_time: Cell<Option<Time>>,
    output_time: Cell<Time>,
    /// When a look last found no connection to another replica.
    found_alone: Cell<Option<Time>>,
    contact: Cell<Contact>,
    /// With its round.
    reading: RefCell<Option<(u64, Reading)>>,
}

impl Start {
    pub(super) fn send_pulse(&self) {
        let (health, vitals, output_time) =
            (&self.health, self.progress.vitals(), *self.last_output.borrow());
        let pulse = Pulse {
            has_stepped: health.step_time.replace(vitals.progress_time) != vitals.progress_time,
            has_written: health.output_time.replace(output_time) != output_time,
            is_count_finished: vitals.is_count_finished,
            loss: vitals.loss,
            contact: health.contact.get(),
        };
        if health.last_pulse.replace(pulse) != pulse || pulse.has_stepped || pulse.has_written {
            self.tell(ToLeader::Pulse(pulse));
        }
    }

    /// A gang keeps its connections while it trains, so one look between two steps shows whether it has any.
    pub(super) async fn look_for_contact(&self) {
        let (orders, Health { found_alone, contact, .. }) = (&self.context.settings.orders, &self.health);
        // A driver's ranks are connected through the driver.
        let is_moot = orders.rendezvous.replicas == 1 || orders.work.start == StartMode::Leader;
        let Some(step_time) = self.progress.vitals().progress_time.filter(|_| !is_moot) else { return };
        match (contact.get(), found_alone.get()) {
            (Contact::Connected, _) => {}
            (Contact::Unknown, Some(look)) if step_time > look => contact.set(Contact::Alone),
            (_, Some(look)) if step_time < look + CONTACT_PERIOD => {}
            _ => {
                let surroundings = self.surroundings();
                match threads::run("contact", move || surroundings.has_contact()).await.flatten() {
                    Some(false) => found_alone.set(Some(now())),
                    // What cannot be known is not held against the job.
                    Some(true) | None => contact.set(Contact::Connected),
                }
            }
        }
    }

    pub async fn probe(&self, round: u64) -> Option<Probe> {
        let settings = &self.context.settings;
        let trees = self.snapshot().await?;
        let found = read_ranks(&trees).await;
        let subjects = Vec::from_iter(found.iter().map(|found| Subject::new(found, &trees)));
        let (devices, surroundings) = (settings.orders.work.devices.clone(), self.surroundings());
        let reading = diagnosis::take_reading(subjects, devices, surroundings).await;
        let reading = reading.map(|reading| Reading { logged_bytes: self.output_bytes.get(), ..reading });
        let before = self.health.reading.replace(reading.clone().map(|reading| (round, reading)));
        let pair = reading.zip(before.filter(|(earlier, _)| earlier + 1 == round));
        // The stacks of a daemon's workers are not read.
        let are_all_read = settings.orders.work.daemon.is_empty();
        Some(Probe {
            stacks: self.grouped(&found),
            postures: pair
                .as_ref()
                .filter(|_| are_all_read)
                .and_then(|(now, (_, before))| now.postures_since(before)),
            is_idle: pair.map(|(now, (_, before))| now.is_idle_since(&before)),
            is_in_script: settings.replica == 0
                && trees.iter().any(|top| top.role == Role::Launcher && top.is_shell()),
            has_traceback: plain_text(&self.context.log.tail.borrow()).contains(TRACEBACK),
        })
    }

    fn surroundings(&self) -> Surroundings {
        let settings = &self.context.settings;
        let others = self.peers.iter().filter(|peer| peer.address != settings.address);
        Surroundings {
            own_address: settings.address.parse().ok().filter(|_| settings.in_pod()),
            peers: others.filter_map(|peer| peer.address.parse().ok()).collect(),
        }
    }
}
