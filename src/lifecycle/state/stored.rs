//! A [`Run`] as a job's status stores it. That form only gains fields, since the previous release reads it too.

use super::gang::Gang;
use super::ledger::{Ledger, Spent};
use super::nodes::Nodes;
use super::transition::{Attempt, Finish, Regroup};
use super::{EarlierTrainers, Run};
use crate::api::{Phase, Progress, Spares, Stage, TrainingJobStatus};
use crate::lifecycle::{MAX_COUNT, seconds, time};
use crate::protocol::Counters;

impl From<&TrainingJobStatus> for Run {
    fn from(status: &TrainingJobStatus) -> Self {
        let progress = &status.progress;
        let counters = Counters {
            starts: progress.starts,
            restarts: status.restarts,
            disruptions: status.disruptions,
            excused: progress.excused,
            forgiven: progress.forgiven.unwrap_or(0),
            clean_seconds: progress.clean_seconds.unwrap_or(0),
        };
        Self {
            number: status.run,
            attempt_number: status.attempt,
            attempt: read_attempt(status),
            gang: Gang {
                size: progress.replicas,
                min_size: progress.min_replicas,
                has_agent: progress.agent,
                replaced: progress.seats.clone(),
                last_resize: progress.seating.clone(),
                spares: progress.spares.clone().unwrap_or_default(),
            },
            ledger: Ledger {
                spent: Spent { counters, consecutive_failures: progress.setbacks },
                agents_share: progress.reported,
                failures: status.failures.clone(),
                nodes: Nodes {
                    suspect: progress.suspect_nodes.clone(),
                    avoided: status.avoided_nodes.clone(),
                },
                first_start: seconds(&status.start_time),
                down_since: seconds(&progress.down_time),
            },
            earlier: EarlierTrainers {
                stopping: progress.stopping.clone(),
                vanished_pod_deadline: seconds(&progress.straggler_time),
                deleted_pod_deadline: seconds(&progress.fence_time),
            },
            held: progress.held.clone(),
            has_secret: progress.has_secret,
            restart_request: progress.restart_request.clone(),
            must_requeue: progress.requeue,
            is_suspended_by_rule: progress.suspended_by_rule,
        }
    }
}

fn read_attempt(status: &TrainingJobStatus) -> Attempt {
    let progress = &status.progress;
    let (stage, running_since) = (progress.stage, seconds(&progress.running_time));
    if status.is_finished() {
        let (has_succeeded, time) =
            (status.phase == Some(Phase::Succeeded), seconds(&status.completion_time));
        return Attempt::Finished(Finish { has_succeeded, time, stage, running_since });
    }
    let (not_before, assigned_at) = (seconds(&progress.retry_time), seconds(&progress.seated_time));
    let attempt = match (stage, seconds(&progress.replacing_time), running_since) {
        (Stage::Waiting, ..) => return Attempt::Absent { not_before },
        (Stage::Creating, ..) => Attempt::Creating,
        (Stage::Created, Some(since), _) => Attempt::Regrouping(Regroup { since, assigned_at, not_before }),
        (Stage::Created, None, Some(since)) => Attempt::Running { since },
        (Stage::Created, None, None) => Attempt::Starting { not_before },
    };
    match seconds(&progress.broken_time) {
        Some(since) => Attempt::Broken { since, was: Box::new(attempt) },
        None => attempt,
    }
}

impl Run {
    /// The status with this run in it. Its phase and its message stay as they are.
    pub fn store_in(&self, status: TrainingJobStatus) -> TrainingJobStatus {
        let Self { attempt, gang, ledger, earlier, .. } = self;
        let (counters, regroup) = (ledger.spent.counters, attempt.regroup());
        let if_any = |count: u32| (count > 0).then_some(count.min(MAX_COUNT));
        let progress = Progress {
            stage: attempt.stage(),
            running_time: attempt.running_since().and_then(time),
            broken_time: if let Attempt::Broken { since, .. } = attempt { time(*since) } else { None },
            retry_time: attempt.not_before().and_then(time),
            replacing_time: regroup.and_then(|regroup| time(regroup.since)),
            seated_time: regroup.and_then(|regroup| time(regroup.assigned_at?)),
            replicas: gang.size,
            min_replicas: gang.min_size,
            agent: gang.has_agent,
            seats: gang.replaced.clone(),
            seating: gang.last_resize.clone(),
            spares: Some(gang.spares.clone()).filter(|spares| *spares != Spares::default()),
            starts: counters.starts,
            excused: counters.excused.min(MAX_COUNT),
            forgiven: if_any(counters.forgiven.min(counters.restarts)),
            clean_seconds: if_any(counters.clean_seconds),
            reported: ledger.agents_share,
            setbacks: ledger.spent.consecutive_failures,
            suspect_nodes: ledger.nodes.suspect.clone(),
            down_time: ledger.down_since.and_then(time),
            stopping: earlier.stopping.clone(),
            straggler_time: earlier.vanished_pod_deadline.and_then(time),
            fence_time: earlier.deleted_pod_deadline.and_then(time),
            held: self.held.clone(),
            has_secret: self.has_secret,
            restart_request: self.restart_request.clone(),
            requeue: self.must_requeue,
            suspended_by_rule: self.is_suspended_by_rule,
            ..status.progress
        };
        TrainingJobStatus {
            run: self.number,
            attempt: self.attempt_number,
            restarts: counters.restarts.min(MAX_COUNT),
            disruptions: counters.disruptions.min(MAX_COUNT),
            failures: ledger.failures.clone(),
            avoided_nodes: ledger.nodes.avoided.clone(),
            start_time: ledger.first_start.and_then(time),
            completion_time: if let Attempt::Finished(finish) = attempt {
                finish.time.and_then(time)
            } else {
                None
            },
            progress,
            ..status
        }
    }
}
