//! The states of an attempt, and every change to a run.
//!
//! ```text
//!           Begin             AllMade             Start           Replace, Resize
//!  Absent ────────► Creating ────────► Starting ────────► Running ───────────────► Regrouping
//!    ▲                                                       ▲                         │
//!    │                                                       └───────── Start ─────────┘
//!    └── End ── any of these four ── Break ──► Broken ── Heal ──► the one that it was
//!
//!  Finish leads from any state to Finished, and NextRun from any state to Absent.
//! ```

use super::gang::{Gang, Loss};
use super::ledger::{Cost, Ledger, Start};
use super::nodes::Nodes;
use super::reason::Remedy;
use super::{EarlierTrainers, Run};
use crate::api::{FailureRecord, Held, Stage};
use crate::lifecycle::{Reason, Seconds};
use crate::protocol::{Charge, Counters};

/// The longest that a request to create a pod takes to land.
pub const IN_FLIGHT_SECONDS: Seconds = 2;

/// Nothing is created for an attempt before its `not_before`.
#[derive(Clone, Debug)]
pub enum Attempt {
    /// It has no pods yet.
    Absent { not_before: Option<Seconds> },
    /// Its pods are being made, so a missing one is yet to come.
    Creating,
    /// All its pods were made, so a missing one is a lost one. If it is slow, its other objects are made again.
    Starting { not_before: Option<Seconds> },
    /// `since` is the ranks' last start.
    Running { since: Seconds },
    /// The ranks are stopped while pods are replaced, or take new places.
    Regrouping(Regroup),
    /// Something has broken, and better evidence of the cause may still come.
    Broken { since: Seconds, was: Box<Attempt> },
    /// The run is over. The attempt's pods stay, for their logs.
    Finished(Finish),
}

#[derive(Clone, Copy, Debug)]
pub struct Regroup {
    pub since: Seconds,
    /// When pods that were up already were last given new places, as spares or for a resize.
    pub assigned_at: Option<Seconds>,
    pub not_before: Option<Seconds>,
}

#[derive(Clone, Copy, Debug)]
pub struct Finish {
    pub has_succeeded: bool,
    pub time: Option<Seconds>,
    /// How far the attempt had come.
    pub stage: Stage,
    pub running_since: Option<Seconds>,
}

#[derive(Clone, Debug)]
pub enum Change {
    // These change the attempt's state.
    Begin(Gang),
    AllMade,
    Start(Start),
    Break,
    Heal,
    /// These replicas get new pods, while the others keep theirs.
    Replace(Vec<Loss>),
    /// A replica, and the number of the spare that becomes its awaited pod.
    UseSpare(u32, u32),
    /// The replicas of the new size, by the ends of their pods' names, and the numbers of the spares among them.
    Resize(Vec<String>, Vec<u32>),
    /// Pods are about to be told their new places.
    Assign,
    /// Nothing more is to be created before this time.
    BackOff(Seconds),
    /// The objects that a slow start needs are about to be made again. The next time is this.
    Recheck(Seconds),
    End(EndReason),
    /// The attempt that was ended last turns out to have succeeded just before.
    UndoEnd,
    Finish(Verdict),
    /// With the run's number, and the restart annotation that it begins with.
    NextRun(u32, Option<String>),

    // These only keep the run's records.
    /// The agents' counters, and the failures that they have restarted in place since the last.
    Report(Counters, Vec<FailureRecord>),
    /// A first start that only some pods show, as the ranks are being stopped.
    PartialStart(Start),
    /// The ranks may have been started this many times, though nothing has shown the last.
    MayHaveStarted(u32),
    Pay(Cost),
    /// The last failure came after the ranks' success, and costs nothing.
    Refund,
    ActOnRestartRequest(Option<String>),
    SuspendByRule,
    MustRequeue(bool),
    Gang(Gang),
    EarlierTrainers(EarlierTrainers),
    Nodes(Nodes),
    Hold(Vec<Held>),
}

/// Why an attempt ends while its run goes on.
#[derive(Clone, Debug)]
pub enum EndReason {
    /// The user wants the ranks to run again, even if they have just succeeded.
    Superseded,
    Suspended,
    Failed,
    /// Its pods cannot work together, through no failure of theirs.
    Mismatch(Mismatch),
    /// The API server has denied one of its pods, for this reason.
    Denied(String),
}

#[derive(Clone, Copy, Debug)]
pub enum Mismatch {
    AgentsStoppedWaiting,
    AgentsMissedResize,
    MorePodsLost,
    PodWouldDiffer,
    ImageMoved,
    SecretDeleted,
    AgentImageChanged,
    /// The pods cannot follow an edit to this size.
    Size(u32),
}

#[derive(Clone, Debug)]
pub enum Verdict {
    Succeeded,
    /// The run cannot pay for its last failure.
    NoRestart(Reason, Charge),
    InvalidSpec(String),
    /// With the name of the Secret.
    CodeMissing(String),
    DeadlineExceeded,
}

pub fn transition(mut run: Run, change: &Change, now: Seconds) -> Run {
    keep_records(&mut run, change);
    let attempt = match (run.attempt, change) {
        // What is learnt of a broken attempt does not mend it.
        (Attempt::Broken { since, was }, Change::AllMade | Change::Start(_)) => {
            Attempt::Broken { since, was: Box::new(next_state(*was, change, now)) }
        }
        (attempt, _) => next_state(attempt, change, now),
    };
    Run { attempt, ..run }
}

fn next_state(attempt: Attempt, change: &Change, now: Seconds) -> Attempt {
    let regroup = attempt.regroup().unwrap_or(Regroup { since: now, assigned_at: None, not_before: None });
    let soon = Some(now + IN_FLIGHT_SECONDS);
    match (attempt.unbroken(), change) {
        (_, Change::Begin(_)) => Attempt::Creating,
        (_, Change::AllMade | Change::UndoEnd) => Attempt::Starting { not_before: None },
        (_, Change::Start(start)) => Attempt::Running { since: start.time },
        (was, Change::Break) => Attempt::Broken { since: now, was: Box::new(was.clone()) },
        (was, Change::Heal) => was.clone(),

        (_, Change::Replace(_)) => Attempt::Regrouping(Regroup { not_before: None, ..regroup }),
        (_, Change::UseSpare(..) | Change::Assign) => {
            Attempt::Regrouping(Regroup { assigned_at: Some(now), ..regroup })
        }
        (_, Change::Resize(..)) => {
            Attempt::Regrouping(Regroup { assigned_at: Some(now), not_before: None, ..regroup })
        }

        (Attempt::Absent { not_before }, Change::BackOff(until)) => {
            Attempt::Absent { not_before: Some(*until).max(*not_before) }
        }
        (Attempt::Starting { .. }, Change::Recheck(next)) => Attempt::Starting { not_before: Some(*next) },
        (Attempt::Regrouping(_), Change::BackOff(until) | Change::Recheck(until)) => {
            Attempt::Regrouping(Regroup { not_before: Some(*until), ..regroup })
        }

        // A restart or a suspension cuts a back-off down to the wait for requests in flight, and adds no wait.
        (Attempt::Absent { not_before }, Change::End(_)) => {
            Attempt::Absent { not_before: soon.min(*not_before) }
        }
        (_, Change::End(_)) => Attempt::Absent { not_before: None },
        (was, Change::Finish(verdict)) => Attempt::Finished(Finish {
            has_succeeded: matches!(verdict, Verdict::Succeeded),
            time: Some(now),
            stage: was.stage(),
            running_since: was.running_since(),
        }),
        _ => attempt,
    }
}

/// Brings all but the attempt's state up to date. That is still the state from before the change.
fn keep_records(run: &mut Run, change: &Change) {
    let Run { attempt, gang, ledger, earlier, .. } = run;
    let regrouping_since = attempt.regroup().map(|regroup| regroup.since);
    match change {
        Change::Begin(next) => {
            (*gang, *earlier) = (next.clone(), EarlierTrainers::default());
            // A new attempt's agents are told all the run's restarts.
            ledger.agents_share = None;
        }
        Change::AllMade => run.has_secret |= gang.agents_meet(),
        Change::Start(start) => {
            ledger.start(*start, attempt.running_since());
            gang.start(start.is_reported);
        }
        Change::Replace(losses) => losses.iter().for_each(|loss| gang.replace(*loss)),
        Change::UseSpare(replica, spare) => {
            gang.use_spare(*replica, *spare);
            ledger.change_remedy(Remedy::Spare, regrouping_since);
        }
        Change::Resize(pods, spares) => {
            gang.resize(pods, spares);
            ledger.change_remedy(Remedy::Shrink, regrouping_since);
        }
        Change::End(ending) => {
            match ending {
                EndReason::Superseded => {}
                EndReason::Suspended => ledger.down_since = None,
                _ => ledger.change_remedy(Remedy::NewPods, regrouping_since),
            }
            run.attempt_number = run.attempt_number.saturating_add(attempt.has_begun().into());
        }
        Change::UndoEnd => {
            run.attempt_number = earlier.stopping.take().map_or(0, |stopping| stopping.attempt)
        }
        Change::NextRun(number, request) => {
            (*gang, *ledger) = (Gang::default(), Ledger::default());
            (run.number, run.attempt_number) = (*number, 1);
            (run.restart_request, run.must_requeue, run.is_suspended_by_rule) =
                (request.clone(), false, false);
        }
        Change::Report(counters, failures) => ledger.observe(*counters, failures),
        Change::PartialStart(start) => ledger.start(*start, None),
        Change::MayHaveStarted(starts) => ledger.count_starts(*starts),
        Change::Pay(cost) => ledger.pay(cost.clone()),
        Change::Refund => ledger.refund(),
        Change::ActOnRestartRequest(request) => {
            (run.restart_request, run.is_suspended_by_rule) = (request.clone(), false)
        }
        Change::SuspendByRule => run.is_suspended_by_rule = true,
        Change::MustRequeue(must) => run.must_requeue = *must,
        Change::Gang(next) => gang.clone_from(next),
        Change::EarlierTrainers(next) => earlier.clone_from(next),
        Change::Nodes(next) => ledger.nodes.clone_from(next),
        Change::Hold(objects) => run.held.extend_from_slice(objects),
        Change::Break
        | Change::Heal
        | Change::Assign
        | Change::BackOff(_)
        | Change::Recheck(_)
        | Change::Finish(_) => {}
    }
}

impl Attempt {
    /// The state that it was in before it broke, or else its state.
    pub fn unbroken(&self) -> &Self {
        if let Self::Broken { was, .. } = self { was } else { self }
    }

    pub fn stage(&self) -> Stage {
        match self.unbroken() {
            Self::Absent { .. } => Stage::Waiting,
            Self::Creating => Stage::Creating,
            Self::Finished(finish) => finish.stage,
            _ => Stage::Created,
        }
    }

    pub fn has_begun(&self) -> bool {
        self.stage() != Stage::Waiting
    }

    /// Whether it has begun, and its run is not over.
    pub fn is_active(&self) -> bool {
        !matches!(self, Self::Absent { .. } | Self::Finished(_))
    }

    pub fn awaits_first_start(&self) -> bool {
        matches!(self.unbroken(), Self::Creating | Self::Starting { .. })
    }

    pub fn running_since(&self) -> Option<Seconds> {
        match self.unbroken() {
            Self::Running { since } => Some(*since),
            Self::Finished(finish) => finish.running_since,
            _ => None,
        }
    }

    pub fn regroup(&self) -> Option<Regroup> {
        if let Self::Regrouping(regroup) = self.unbroken() { Some(*regroup) } else { None }
    }

    pub fn not_before(&self) -> Option<Seconds> {
        match self.unbroken() {
            Self::Absent { not_before } | Self::Starting { not_before } => *not_before,
            Self::Regrouping(regroup) => regroup.not_before,
            _ => None,
        }
    }
}
