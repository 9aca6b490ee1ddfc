//! What the pods and their agents show that the run has yet to record. All of it comes before any judgement.

use std::sync::Arc;

use super::blame::Blame;
use super::{Wait, health, start, stopping};
use crate::api::{FailureRecord, Held};
use crate::lifecycle::{
    Attempt, Change, EndReason, Gang, Leaving, MAX_COUNT, Pod, Query, Remedy, Replica, View, freshest_report,
};
use crate::protocol::MemberId;
use crate::scheduling::kueue::Admission;
use crate::scheduling::{held_in_queue, held_with_pods};

pub fn catch_up(view: &View) -> Result<Option<Vec<Change>>, Query> {
    let (job, run) = (view.job, view.run);
    if view.leaving.iter().any(|(_, why)| *why == Leaving::LaterStatus) {
        view.confirm()?;
    }
    let may_keep_quota = matches!(view.observed.admission, Some(Admission::Admitted | Admission::Unknown(_)));
    let change = match &run.attempt {
        _ if are_all_made(view) => Change::AllMade,
        _ if job.run() != run.number => {
            let next = Change::NextRun(job.run(), job.restart_request.clone());
            return Ok(Some([stopping::end(view, EndReason::Superseded), vec![next]].concat()));
        }
        Attempt::Finished(_) => return stopping::track(view),
        _ if let Some(changes) = stopping::undo_if_succeeded(view) => return Ok(Some(changes)),
        _ if let Some(start) = start::whole(view)
            && health::obstacle(view).is_none() =>
        {
            Change::Start(start)
        }
        _ if let Some(change) = report(view) => change,
        _ if let Some(change) = replacements(view) => change,
        _ if run.must_requeue && !may_keep_quota => Change::MustRequeue(false),
        _ => return stopping::track(view),
    };
    Ok(Some(vec![change]))
}

/// A pod may have gone while no operator ran. If the agents have met, it was made all the same.
fn are_all_made(view: &View) -> bool {
    let have_met = || view.gang.agents_meet() && view.replicas.iter().any(|pod| pod.has_met());
    matches!(view.run.attempt.unbroken(), Attempt::Creating)
        && (view.missing().next().is_none() || have_met())
}

/// The starts and restarts that the agents have made on their own since they were last heard.
fn report(view: &View) -> Option<Change> {
    let run = view.run;
    // A gang that was told to stop reports only when it has stopped, which is after its attempt has ended.
    let attempt = run.attempt_number.saturating_sub((!run.attempt.has_begun()).into());
    let pods = || view.non_spares().filter(|pod| (pod.run, pod.attempt) == (run.number, attempt));
    let report = freshest_report(pods()).filter(|report| run.ledger.is_news(report.counters))?;
    // An agent names a pod by the place that it was told.
    let pods = Vec::from_iter(
        pods().filter(|pod| pod.resize_count == report.resize_count).filter_map(Replica::as_told),
    );
    let unheard = run.ledger.unheard(report.counters);
    let heard = report.recovered.len().saturating_sub((unheard.restarts + unheard.disruptions) as usize);
    let failures = report.recovered[heard..].iter().map(|failure| {
        let pod = pods.iter().find(|pod| failure.member() == Some(pod.id()));
        let blame = Blame::reported(failure, &view.job.controls.budget());
        let record = blame.record_at(failure.time.min(view.now), Remedy::InPlace, pod.copied(), &pods);
        let down_seconds = failure.down_seconds.map(|down| down.min(MAX_COUNT));
        FailureRecord { charged: failure.charged, down_seconds, ..record }
    });
    Some(Change::Report(report.counters, failures.collect()))
}

/// Which replacements have been made, and which of the pods before them have ended. A deleted pod is seen only once.
fn replacements(view: &View) -> Option<Change> {
    // If a pod was made twice, the end of one is not enough.
    let was_seen_to_end = |member: MemberId| {
        let pods: Vec<&Arc<Pod>> =
            view.leaving_attempt().filter(|(_, was)| *was == Some(member)).map(|(pod, _)| pod).collect();
        !pods.is_empty() && pods.iter().all(|pod| pod.has_ended() && !pod.is_unconfirmed())
    };
    let mut replaced = view.gang.replaced.clone();
    for record in &mut replaced {
        record.made |= view.replica(record.replica).is_some();
        // Agents start a new pod's ranks only when those of the pods before it have gone.
        if record.spare.is_none() && view.replica(record.replica).is_some_and(|pod| pod.has_started()) {
            record.ended = record.incarnation;
        }
        while was_seen_to_end(MemberId { replica: record.replica, incarnation: record.ended }) {
            record.ended += 1;
        }
    }
    (replaced != view.gang.replaced).then(|| Change::Gang(Gang { replaced, ..view.gang.clone() }))
}

/// Lists the objects that are about to be made, so that they are given back whenever the operator may crash.
pub fn hold(view: &View, wait: &Wait) -> Option<Change> {
    let mut new = wanted_objects(view, wait);
    new.retain(|object| !view.run.held.contains(object));
    (!new.is_empty()).then_some(Change::Hold(new))
}

pub fn wanted_objects(view: &View, wait: &Wait) -> Vec<Held> {
    let run = view.run;
    match (wait, view.plan) {
        (Wait::Nothing | Wait::Resumption, _) => Vec::new(),
        (_, Err(_)) => run.held.clone(),
        (Wait::DefaultQueue | Wait::Requeue | Wait::Quota, Ok(plan)) => held_in_queue(plan),
        (_, Ok(plan)) => {
            run.workload(Some(plan)).into_iter().chain(held_with_pods(plan, run.attempt_number)).collect()
        }
    }
}
