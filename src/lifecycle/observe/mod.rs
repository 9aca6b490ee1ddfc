//! The first step of a decision: what has happened to the run, or else what it is waiting for.

mod allowed_sizes;
pub mod blame;
pub mod health;
pub mod holdup;
mod image_platform;
mod launch;
pub mod missing_image;
mod records;
mod recovery;
pub mod remedy;
mod resize;
mod silence;
pub mod spares;
mod start;
mod stopping;

use std::collections::BTreeSet;

pub use self::allowed_sizes::AllowedSizes;
use self::blame::Blame;
use self::health::Health;
use self::holdup::Holdup;
pub use self::records::wanted_objects;
use super::{
    Attempt, Change, Cost, EndReason, IN_FLIGHT_SECONDS, Query, Reason, Refusal, Spent, Verdict, View,
    freshest_report, not_admitted, problems,
};
use crate::protocol::{Charge, Counters};
use crate::scheduling::kueue::{Admission, Quota};

pub enum Observation {
    /// Apply these in order, and observe again.
    Changes(Vec<Change>),
    Waiting(Wait),
}

/// What a run that has caught up with its pods is waiting for.
#[derive(Debug)]
pub enum Wait {
    /// It has finished, and waits for nothing.
    Nothing,
    Resumption,
    /// To be labelled for its namespace's default LocalQueue.
    DefaultQueue,
    /// To give back a Workload that does not suit it.
    Requeue,
    Quota,
    /// For the pods before it to stop, or for its back-off.
    Turn,
    Start(Option<Holdup>),
    Ranks,
    /// For better evidence of what broke it.
    Evidence,
}

pub fn observe(view: &View) -> Result<Observation, Query> {
    if let Some(changes) = records::catch_up(view)? {
        return Ok(Observation::Changes(changes));
    }
    let observation = match &view.run.attempt {
        Attempt::Finished(_) => Observation::Waiting(Wait::Nothing),
        Attempt::Absent { .. } => without_gang(view)?,
        _ => with_gang(view)?,
    };
    Ok(match observation {
        Observation::Waiting(wait) if let Some(change) = records::hold(view, &wait) => {
            Observation::Changes(vec![change])
        }
        observation => observation,
    })
}

fn without_gang(view: &View) -> Result<Observation, Query> {
    if let Some(changes) = interruption(view)? {
        return Ok(Observation::Changes(changes));
    }
    let is_suspended = view.job.controls.suspend || view.run.is_suspended_by_rule;
    if is_suspended { Ok(Observation::Waiting(Wait::Resumption)) } else { launch::launch(view) }
}

fn with_gang(view: &View) -> Result<Observation, Query> {
    let health = health::assess(view)?;
    let broken_since = if let Attempt::Broken { since, .. } = view.run.attempt { Some(since) } else { None };
    let changes = match health {
        Health::Succeeded => succeed(view),
        _ if let Some(changes) = interruption(view)? => changes,
        _ if let Some(why) = lost_quota(view) => {
            let blame = Blame::of_gang(Reason::QueueEvicted, Charge::Free, why);
            recovery::recover(view, blame, &BTreeSet::new(), view.now)
        }
        Health::Mismatched(why) => stopping::end(view, EndReason::Mismatch(why)),
        Health::Broken(blame, lost) => match broken_since {
            _ if view.has_come(broken_since.unwrap_or(view.now) + blame.patience) => {
                // A pod may seem silent because the cache has yet to show its end.
                if blame.reason == Reason::NodeLost {
                    view.confirm()?;
                }
                recovery::recover(view, *blame, &lost, broken_since.unwrap_or(view.now))
            }
            None => vec![Change::Break],
            Some(_) => return Ok(Observation::Waiting(Wait::Evidence)),
        },
        _ if broken_since.is_some() => vec![Change::Heal],
        _ if let Some(changes) = launch::supply(view)? => changes,
        Health::Starting(_, Some(since)) if let Some(change) = launch::recheck(view, since) => vec![change],
        Health::Starting(holdup, _) => return Ok(Observation::Waiting(Wait::Start(holdup))),
        Health::Running => return Ok(Observation::Waiting(Wait::Ranks)),
    };
    Ok(Observation::Changes(changes))
}

fn succeed(view: &View) -> Vec<Change> {
    // A pod's status lags its ranks, so one may have been deleted, and be due for replacement, after their success.
    let proof = freshest_report(view.attempt_pods().filter(|pod| pod.exited_zero()));
    let came_first = proof.is_some_and(|report| !view.gang.has_started_in(report));
    let refund = (came_first && recovery::is_recovering(view)).then_some(Change::Refund);
    refund.into_iter().chain(stopping::finish(view, Verdict::Succeeded)).collect()
}

/// What the spec, the user or the time does to a run, however healthy its pods are.
fn interruption(view: &View) -> Result<Option<Vec<Change>>, Query> {
    let (job, run) = (view.job, view.run);
    if let Some(verdict) = fatal_condition(view)? {
        return Ok(Some(stopping::finish(view, verdict)));
    }
    // The ranks keep what they have earned by running steadily.
    let earned = run.ledger.spent.after(view.uptime(), &job.controls.budget()).counters;
    let pay = |counters| {
        let spent = Spent { counters, ..run.ledger.spent };
        run.attempt.is_active().then_some(Change::Pay(Cost { spent, failure: None, down_since: None }))
    };
    let (mut changes, ending) = if job.asks_restart(&run.restart_request) {
        let quota = view.observed.quota.and_then(Quota::pods).zip(view.plan.ok());
        let must_requeue = quota.is_some_and(|(admitted, plan)| admitted != plan.elastic.pods());
        let mut changes = Vec::from_iter(pay(Counters { disruptions: earned.disruptions + 1, ..earned }));
        changes.extend([
            Change::ActOnRestartRequest(job.restart_request.clone()),
            Change::MustRequeue(must_requeue),
        ]);
        (changes, EndReason::Superseded)
    } else if job.controls.suspend && !is_suspended(view) {
        (Vec::from_iter(pay(earned)), EndReason::Suspended)
    } else {
        return Ok(None);
    };
    changes.extend(stopping::end(view, ending));
    Ok(Some(changes))
}

/// Whether a suspension has nothing left to stop: no gang, no recovery and no back-off.
fn is_suspended(view: &View) -> bool {
    let (attempt, ledger) = (&view.run.attempt, &view.run.ledger);
    !attempt.is_active()
        && ledger.down_since.is_none()
        && attempt.not_before() <= Some(view.now + IN_FLIGHT_SECONDS)
}

fn fatal_condition(view: &View) -> Result<Option<Verdict>, Query> {
    let (job, attempt) = (view.job, view.run.attempt.unbroken());
    // The time that an earlier run has taken does not count.
    let deadline = if view.run.number == job.status.run { job.deadline(&job.status) } else { None };
    Ok(match (view.plan, &view.outcomes.refusal) {
        // A newer operator may refuse what an older one started. That must not end a gang that has all its pods.
        (Err(found), _) if matches!(attempt, Attempt::Absent { .. } | Attempt::Creating) => {
            Some(Verdict::InvalidSpec(problems(found)))
        }
        (_, Some(Refusal::Invalid(why))) => Some(Verdict::InvalidSpec(why.clone())),
        _ if let Some(secret) = missing_code(view)? => Some(Verdict::CodeMissing(secret)),
        _ => deadline.is_some_and(|deadline| view.has_come(deadline)).then_some(Verdict::DeadlineExceeded),
    })
}

/// A Secret of the job's code that does not exist, once a pod has waited long enough to mount it.
fn missing_code(view: &View) -> Result<Option<String>, Query> {
    let has_code = view.plan.is_ok_and(|plan| !plan.code_secrets.is_empty());
    let deadline = view.replicas.iter().filter_map(|pod| pod.code_deadline()).min();
    if has_code && deadline.is_some_and(|deadline| view.has_come(deadline)) {
        view.observed.missing_code.clone().ok_or(Query::MissingCode)
    } else {
        Ok(None)
    }
}

fn lost_quota(view: &View) -> Option<String> {
    match view.observed.admission.as_ref()? {
        Admission::Admitted | Admission::Unknown(_) => None,
        admission => Some(not_admitted(admission)),
    }
}
