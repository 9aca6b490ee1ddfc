//! What is read from a member's state: its report, its deadlines and its exit code.

use std::time::Duration;

use super::{ExitReason, Exits, Fate, Link, Member, Ranks};
use crate::agent::coordination::{FINISHED_PATIENCE, KILL_PATIENCE, Time};
use crate::protocol::{Cause, Failure, Report};

impl Member {
    pub fn report(&self) -> Report {
        let mut report = self.for_operator.clone();
        report.pause = self.pause.as_ref().map(|pause| pause.failure.clone());
        report.cannot_reach_leader = self.link == Link::Unreachable;
        if self.own != self.leader {
            // The lease also expires under a healthy leader, when another member is silent.
            let is_silent = self.lease.has_lapsed() && self.link != Link::Connected;
            report.silent = Vec::from_iter(is_silent.then_some(self.leader));
        }
        match &self.fate {
            Fate::Exits(ExitReason::Failed { failure, alone }) => {
                Report { alone: *alone, ..report.failed(failure.clone()) }
            }
            _ => report,
        }
    }

    pub fn is_described(&self) -> bool {
        self.description.is_some()
    }

    /// Whether its ranks are saving together with the others'. Leaving its leader now would end everyone's lease.
    pub fn is_saving(&self) -> bool {
        matches!(self.ranks, Ranks::Stopping(stop) if stop.is_saving())
    }

    /// When an [`Tick`](super::Input::Tick) is next due.
    pub fn deadline(&self) -> Option<Time> {
        let of_ranks = match self.ranks {
            Ranks::Stopping(stop) if !stop.has_killed => Some(self.kill_at),
            Ranks::Stopping(_) => Some(self.kill_at + KILL_PATIENCE),
            Ranks::None if self.exits() => Some(self.kill_at + KILL_PATIENCE),
            Ranks::None => self.give_up_at(),
            Ranks::Working(_) | Ranks::Stuck => None,
        };
        let of_link = if let Link::Searching(until) = self.link { until } else { None };
        let of_fate = if let Fate::Moves(disband_at) = self.fate { disband_at } else { None };
        [of_ranks, of_link, of_fate, self.lapse_time()].into_iter().flatten().min()
    }

    /// From when no process may be alive here, unless a later step says otherwise.
    pub fn fence_time(&self) -> Option<Time> {
        match self.ranks {
            Ranks::None => None,
            Ranks::Working(_) => self.lease.expiry(),
            Ranks::Stopping(_) | Ranks::Stuck => self.lease.expiry().into_iter().chain([self.kill_at]).min(),
        }
    }

    /// When to stop waiting for the lease to be renewed.
    pub(super) fn lapse_time(&self) -> Option<Time> {
        let has_succeeded = matches!(self.ranks, Ranks::Working(Exits::AllZero));
        Some(self.lease.expiry()? + if has_succeeded { FINISHED_PATIENCE } else { Duration::ZERO })
    }

    pub(super) fn give_up_at(&self) -> Option<Time> {
        self.pause.as_ref()?.give_up_at
    }

    pub(super) fn exits(&self) -> bool {
        matches!(self.fate, Fate::Exits(_))
    }
}

impl ExitReason {
    pub(super) fn exit_code(&self) -> u8 {
        match self {
            Self::Succeeded => 0,
            Self::Failed { failure, .. } if failure.cause == Cause::Stopped => Failure::TERMINATED as u8,
            Self::Failed { failure, .. } => u8::try_from(failure.exit_code.unwrap_or(1)).unwrap_or(1).max(1),
        }
    }
}
