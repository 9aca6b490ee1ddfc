//! The run's counters and its list of failures.
//!
//! Two parties spend the budget. The agents pay for restarts in place and the operator for new pods, and the
//! status shows the sum.

use std::sync::Arc;

use super::blame::Blame;
use super::reason::Remedy;
use super::remedy::History;
use super::roster::{Roster, is_of_last_gang};
use super::{Inputs, MAX_COUNT, Pod, Reason, Seconds, nodes, seconds, time};
use crate::api::{FailureRecord, Ledger, Stage, TrainingJobStatus};
use crate::protocol::{Counters, Report};

const MAX_FAILURES: usize = 5;
/// How long after a sidecar's failure a rank's may be owed to it.
const SIDECAR_SECONDS: Seconds = 60;

pub fn counters(status: &TrainingJobStatus) -> Counters {
    let progress = &status.progress;
    Counters {
        starts: progress.starts,
        restarts: status.restarts,
        disruptions: status.disruptions,
        excused: progress.excused,
        forgiven: progress.forgiven.unwrap_or(0),
        clean_seconds: progress.clean_seconds.unwrap_or(0),
    }
}

/// The counters less what the operator has paid for in this attempt.
pub fn agents_counters(status: &TrainingJobStatus) -> Counters {
    let Ledger { restarts, disruptions } = reported(status);
    Counters { restarts, disruptions, ..counters(status) }
}

pub fn history(status: &TrainingJobStatus) -> History {
    History { counters: counters(status), setbacks: status.progress.setbacks }
}

/// Records a restart that the operator pays for. The agents do not know of it, so their count is kept apart.
pub fn pay(status: &mut TrainingJobStatus, counters: Counters) {
    status.progress.reported = Some(reported(status));
    set_counters(status, counters);
}

/// Takes back the last failure that the operator paid for, since the ranks had succeeded before it.
pub fn refund(status: &mut TrainingJobStatus) {
    if let Some(failure) = status.failures.pop_if(|failure| failure.remedy != Remedy::InPlace.name()) {
        let counter = if failure.charged { &mut status.restarts } else { &mut status.disruptions };
        *counter = counter.saturating_sub(1);
    }
    status.progress.down_time = None;
}

/// The counters as the agents last reported them.
fn reported(status: &TrainingJobStatus) -> Ledger {
    status.progress.reported.unwrap_or(Ledger { restarts: status.restarts, disruptions: status.disruptions })
}

pub fn set_counters(status: &mut TrainingJobStatus, counters: Counters) {
    status.restarts = counters.restarts.min(MAX_COUNT);
    status.disruptions = counters.disruptions.min(MAX_COUNT);
    status.progress.starts = counters.starts.min(MAX_COUNT);
    status.progress.excused = counters.excused.min(MAX_COUNT);
    let if_any = |count: u32| (count > 0).then_some(count.min(MAX_COUNT));
    status.progress.forgiven = if_any(counters.forgiven.min(counters.restarts));
    status.progress.clean_seconds = if_any(counters.clean_seconds);
}

pub fn freshest_report<'a>(pods: impl Iterator<Item = &'a Arc<Pod>>) -> Option<&'a Report> {
    pods.filter_map(|pod| pod.report.as_deref()).max_by_key(|report| report.freshness())
}

/// Adds the starts and restarts that the agents have made on their own since they were last heard.
pub fn absorb_reports(inputs: Inputs, roster: &Roster, status: &mut TrainingJobStatus) {
    // A gang that was told to stop reports only when it has stopped, which is after its attempt has ended.
    let pods = roster.gang.iter().chain(&roster.leaving).copied();
    let pods = Vec::from_iter(pods.filter(|pod| is_of_last_gang(pod, status)));
    let Some(report) = freshest_report(pods.iter().copied()) else { return };

    let (known, heard, told) = (counters(status), reported(status), report.counters);
    let restarts = told.restarts.min(MAX_COUNT).saturating_sub(heard.restarts);
    let disruptions = told.disruptions.min(MAX_COUNT).saturating_sub(heard.disruptions);
    let unrecorded = (restarts + disruptions) as usize;
    for failure in &report.recovered[report.recovered.len().saturating_sub(unrecorded)..] {
        let blame = Blame::reported(failure, &inputs.job.controls.budget());
        let pod = pods.iter().find(|pod| failure.member() == Some(pod.member()));
        let record = FailureRecord {
            charged: failure.charged,
            down_seconds: failure.down_seconds.map(|down| down.min(MAX_COUNT)),
            ..blame.record(&pods)
        };
        record_failure(status, record, pod.map(|pod| &***pod), Remedy::InPlace, failure.time.min(inputs.now));
    }
    if let Some(ledger) = &mut status.progress.reported {
        ledger.restarts += restarts;
        ledger.disruptions += disruptions;
    }
    let sum = Counters {
        starts: known.starts.max(told.starts),
        restarts: known.restarts.saturating_add(restarts),
        disruptions: known.disruptions.saturating_add(disruptions),
        excused: if unrecorded > 0 { told.excused } else { known.excused },
        forgiven: known.forgiven.max(told.forgiven),
        clean_seconds: if unrecorded > 0 { told.clean_seconds } else { known.clean_seconds },
    };
    set_counters(status, sum);
    if let Some(started) = report.started_at
        && told.starts > known.starts
        && status.progress.stage != Stage::Waiting
        && status.progress.replacing_time.is_none()
    {
        record_start(status, started.min(inputs.now));
    }
}

/// Counts the attempt's first start if a pod shows one, and no report has told of it.
pub fn notice_first_start(roster: &Roster, status: &mut TrainingJobStatus, now: Seconds) {
    let agent = status.progress.agent;
    let has_run = roster.gang.iter().any(|pod| pod.has_started() || (!agent && pod.exit().is_some()));
    if has_run && status.progress.running_time.is_none() && status.progress.replacing_time.is_none() {
        record_start(status, now);
        status.progress.starts = status.progress.starts.saturating_add(1);
    }
}

/// For how long the ranks had run by this time, since their last start.
pub fn uptime(status: &TrainingJobStatus, at: Seconds) -> Option<Seconds> {
    Some(at.saturating_sub(seconds(&status.progress.running_time)?))
}

/// Adds a start to the time that the run's ranks have run, once the status shows that it is over.
pub fn count_time_run(before: &TrainingJobStatus, status: &mut TrainingJobStatus, now: Seconds) {
    let (old, new) = (&before.progress, &status.progress);
    // A run that an older operator had already restarted has no total to add to.
    let is_counted = before.run == status.run && (old.ran_seconds.is_some() || old.starts <= 1);
    let Some(began) =
        seconds(&old.running_time).filter(|_| is_counted && old.running_time != new.running_time)
    else {
        return;
    };
    let ended = seconds(&new.running_time).or(seconds(&new.down_time)).unwrap_or(now);
    let recovered = status.failures.iter().filter(|failure| !before.failures.contains(failure));
    let down: Seconds = recovered.filter_map(|failure| failure.down_seconds).map(Seconds::from).sum();
    let ran = Seconds::from(old.ran_seconds.unwrap_or(0)) + (ended - began - down).max(0);
    status.progress.ran_seconds = Some(ran.min(MAX_COUNT.into()) as u32);
}

pub fn record_start(status: &mut TrainingJobStatus, at: Seconds) {
    if uptime(status, at).is_some_and(|uptime| uptime >= Counters::STEADY_SECONDS.into()) {
        status.progress.setbacks = 0;
    }
    status.progress.running_time = time(at);
    status.start_time = time(seconds(&status.start_time).unwrap_or(at));
    // The first failure is recorded only once its cause is known, which is after the break.
    let Some(down_time) = seconds(&status.progress.down_time.take()) else { return };
    let open = status
        .failures
        .iter_mut()
        .filter(|failure| failure.remedy != Remedy::InPlace.name() && failure.down_seconds.is_none());
    for (index, failure) in open.filter(|failure| seconds(&failure.time) >= Some(down_time)).enumerate() {
        let since = if index == 0 { down_time } else { seconds(&failure.time).unwrap_or(at) };
        failure.down_seconds = Some((at - since).clamp(0, MAX_COUNT.into()) as u32);
    }
}

/// Adds a failure to the status, with its pod, and holds it against that pod's node.
pub fn record_failure(
    status: &mut TrainingJobStatus,
    record: FailureRecord,
    pod: Option<&Pod>,
    remedy: Remedy,
    at: Seconds,
) -> FailureRecord {
    let sidecar = pod.and_then(|pod| match Reason::parse(&record.reason)? {
        Reason::Error | Reason::Signal | Reason::Hang => pod.sidecar_exit.as_deref().filter(|exit| {
            // The two times are from different clocks, in whole seconds.
            exit.time <= at + 1 && (exit.is_down || at <= exit.time + SIDECAR_SECONDS)
        }),
        Reason::StartTimeout => pod.failing_sidecar(),
        _ => None,
    });
    let failure = FailureRecord {
        time: time(at),
        sidecar: sidecar.map(|exit| exit.name.clone()),
        pod: pod.map(|pod| pod.name.to_string()),
        node: pod.and_then(|pod| pod.node.as_deref()).map(str::to_owned),
        remedy: remedy.name(),
        ..record
    };
    nodes::hold_against(status, &failure);
    let failures = &mut status.failures;
    failures.insert(failures.partition_point(|earlier| earlier.time <= failure.time), failure.clone());
    failures.drain(..failures.len().saturating_sub(MAX_FAILURES));
    failure
}
