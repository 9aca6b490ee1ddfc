//! The run's counters and its list of failures.
//!
//! Two parties spend the budget. The agents pay for restarts in place and the operator for new pods, and the
//! status shows the sum.

use super::nodes::Nodes;
use super::reason::Remedy;
use crate::api::{FailureRecord, RestartCount};
use crate::lifecycle::{MAX_COUNT, Seconds, seconds};
use crate::protocol::{Counters, Policy};

pub const MAX_FAILURES: usize = 5;

#[derive(Clone, Debug, Default)]
pub struct Ledger {
    pub spent: Spent,
    /// The part of the run's restarts that the attempt's agents know of. `None` until the operator pays for one.
    pub agents_share: Option<RestartCount>,
    pub failures: Vec<FailureRecord>,
    pub nodes: Nodes,
    pub first_start: Option<Seconds>,
    /// Since when the ranks have been down because of a failure.
    pub down_since: Option<Seconds>,
}

/// One launch of the ranks.
#[derive(Clone, Copy, Debug)]
pub struct Start {
    /// From 1 in each run, and one more than its `MUSTER_RESTARTS`. It only has to rise.
    pub number: u32,
    pub time: Seconds,
    /// Whether an agent has told of it. Otherwise the pods' probes have.
    pub is_reported: bool,
}

/// What a run's failures have cost so far.
#[derive(Clone, Copy, Debug, Default)]
pub struct Spent {
    pub counters: Counters,
    /// How many attempts in a row have ended early. The back-off grows with it.
    pub consecutive_failures: u32,
}

/// What the operator pays when it stops the ranks.
#[derive(Clone, Debug)]
pub struct Cost {
    /// With the restart paid for.
    pub spent: Spent,
    pub failure: Option<Box<FailureRecord>>,
    pub down_since: Option<Seconds>,
}

impl Spent {
    /// With what the ranks have earned by running for this long.
    pub fn after(self, uptime: Option<Seconds>, policy: &Policy) -> Self {
        let uptime = uptime.map_or(0, |uptime| uptime.clamp(0, u32::MAX.into()) as u32);
        let consecutive_failures =
            if uptime >= Counters::STEADY_SECONDS { 0 } else { self.consecutive_failures };
        Self { counters: self.counters.after(uptime, policy), consecutive_failures }
    }
}

impl Ledger {
    /// The counters less what the operator has paid for in this attempt.
    pub fn agents_counters(&self) -> Counters {
        self.agents_share.map_or(self.spent.counters, |RestartCount { restarts, disruptions }| Counters {
            restarts,
            disruptions,
            ..self.spent.counters
        })
    }

    /// The restarts in a report's counters that are not in the run's yet.
    pub fn unheard(&self, told: Counters) -> RestartCount {
        let heard = self.agents_counters();
        RestartCount {
            restarts: told.restarts.min(MAX_COUNT).saturating_sub(heard.restarts),
            disruptions: told.disruptions.min(MAX_COUNT).saturating_sub(heard.disruptions),
        }
    }

    /// Whether [`Self::observe`] would learn anything from these counters.
    pub fn is_news(&self, told: Counters) -> bool {
        self.unheard(told) != RestartCount::default()
            || told.starts.min(MAX_COUNT) > self.spent.counters.starts
            || told.forgiven > self.spent.counters.forgiven
    }

    /// Adds what the agents have done on their own. To observe the same counters again adds nothing.
    pub fn observe(&mut self, told: Counters, failures: &[FailureRecord]) {
        let unheard = self.unheard(told);
        let add = |restarts: &mut u32, disruptions: &mut u32| {
            *restarts = restarts.saturating_add(unheard.restarts);
            *disruptions = disruptions.saturating_add(unheard.disruptions);
        };
        self.agents_share.iter_mut().for_each(|share| add(&mut share.restarts, &mut share.disruptions));
        add(&mut self.spent.counters.restarts, &mut self.spent.counters.disruptions);
        if unheard != RestartCount::default() {
            (self.spent.counters.excused, self.spent.counters.clean_seconds) =
                (told.excused, told.clean_seconds);
        }
        self.spent.counters.forgiven = self.spent.counters.forgiven.max(told.forgiven);
        self.count_starts(told.starts);
        failures.iter().for_each(|failure| self.record(failure.clone()));
    }

    pub fn count_starts(&mut self, starts: u32) {
        self.spent.counters.starts = self.spent.counters.starts.max(starts.min(MAX_COUNT));
    }

    /// `previous` is the start before it, if the ranks have run since then as far as the operator knows.
    pub fn start(&mut self, Start { number, time, .. }: Start, previous: Option<Seconds>) {
        self.count_starts(number);
        self.first_start.get_or_insert(time);
        if previous.is_some_and(|previous| time.saturating_sub(previous) >= Counters::STEADY_SECONDS.into()) {
            self.spent.consecutive_failures = 0;
        }
        let Some(down_since) = self.down_since.take() else { return };
        let open = self.failures.iter_mut().filter(|failure| {
            failure.remedy != Remedy::InPlace.name()
                && failure.down_seconds.is_none()
                && seconds(&failure.time) >= Some(down_since)
        });
        for (index, failure) in open.enumerate() {
            // The first failure is recorded only once its cause is known, which is after the break.
            let since = if index == 0 { down_since } else { seconds(&failure.time).unwrap_or(time) };
            failure.down_seconds = Some(time.saturating_sub(since).clamp(0, MAX_COUNT.into()) as u32);
        }
    }

    /// The agents do not know what the operator pays, so from here on their own count is kept apart.
    pub fn pay(&mut self, Cost { spent, failure, down_since }: Cost) {
        let Counters { restarts, disruptions, starts, .. } = self.spent.counters;
        self.agents_share.get_or_insert(RestartCount { restarts, disruptions });
        self.spent = Spent { counters: Counters { starts, ..spent.counters }, ..spent };
        self.down_since = self.down_since.or(down_since);
        failure.into_iter().for_each(|failure| self.record(*failure));
    }

    /// Takes back the last failure, if the operator paid for it.
    pub fn refund(&mut self) {
        if let Some(failure) = self.failures.pop_if(|failure| failure.remedy != Remedy::InPlace.name()) {
            let Counters { restarts, disruptions, .. } = &mut self.spent.counters;
            let counter = if failure.charged { restarts } else { disruptions };
            *counter = counter.saturating_sub(1);
        }
        self.down_since = None;
    }

    /// Notes what is being done instead about the failures since the gang began to regroup.
    pub fn change_remedy(&mut self, remedy: Remedy, regrouping_since: Option<Seconds>) {
        let Some(since) = regrouping_since else { return };
        // Remedies are tried in this order, so a spare does not undo an earlier shrink.
        let tried = [Remedy::ReplacePod, Remedy::Spare, Remedy::Shrink].into_iter();
        let earlier = Vec::from_iter(tried.take_while(|earlier| *earlier != remedy).map(Remedy::name));
        for failure in self.failures.iter_mut().filter(|failure| seconds(&failure.time) >= Some(since)) {
            if earlier.contains(&failure.remedy) {
                failure.remedy = remedy.name();
            }
        }
    }

    fn record(&mut self, failure: FailureRecord) {
        self.nodes.weigh(&failure, &self.failures);
        let failures = &mut self.failures;
        failures.insert(failures.partition_point(|earlier| earlier.time <= failure.time), failure);
        failures.drain(..failures.len().saturating_sub(MAX_FAILURES));
    }
}
