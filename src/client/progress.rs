//! All that a view takes from the operator's own state: from `status.progress`, and from the places of pods.

use std::cmp::Reverse;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde::Serialize;

use crate::lifecycle::{Job, Pod, Seconds, seconds};

/// A job's own pods, by what each is to the gang.
#[derive(Default)]
pub struct Places<'a> {
    /// Each replica's number and its newest pod, in order. Between two attempts these are the pods of the one before,
    /// since their states and logs say what happened.
    pub replicas: Vec<(u32, &'a Pod)>,
    /// The pods that newer ones have taken over from, each with the replica that it was.
    pub leaving: Vec<(u32, &'a Pod)>,
    pub spares: Vec<&'a Pod>,
}

/// Each pod is shown in the place that it was last told, since its log and its variables are of that one.
pub fn places(mut pods: Vec<&Pod>) -> Places<'_> {
    let gang_of = |pod: &Pod| (pod.run, pod.attempt, pod.resize_count);
    let newest_gang = pods.iter().filter(|pod| pod.member.is_some()).map(|pod| gang_of(pod)).max();
    pods.sort_by_key(|pod| (pod.replica(), Reverse(pod.member)));
    let mut places = Places::default();
    for pod in pods {
        let last = places.replicas.last().map(|(replica, _)| *replica);
        match pod.replica() {
            None => places.spares.push(pod),
            Some(replica) if Some(gang_of(pod)) == newest_gang && last != Some(replica) => {
                places.replicas.push((replica, pod))
            }
            Some(replica) => places.leaving.push((replica, pod)),
        }
    }
    places
}

/// Whether a pod's attempt has ended, or will once the operator has seen the last change.
pub fn is_superseded(pod: &Pod, job: &Job) -> bool {
    has_unseen_restart(job) || (pod.run, pod.attempt) < (job.run(), job.status.attempt)
}

/// Whether a restart has been asked for, and the operator has yet to act on that.
pub fn has_unseen_restart(job: &Job) -> bool {
    job.asks_restart(&job.status.progress.restart_request)
}

/// The present number of replicas, if the job has a gang.
pub fn size(job: &Job) -> Option<u32> {
    job.size()
}

pub fn is_suspended_by_rule(job: &Job) -> bool {
    job.status.progress.suspended_by_rule && !has_unseen_restart(job)
}

/// The charged restarts that `resetAfterSeconds` has given back.
pub fn restarts_given_back(job: &Job) -> u32 {
    job.status.progress.forgiven.unwrap_or(0)
}

/// For how long the run's ranks have run. It is not known for a job that was restarted before the operator counted it.
pub fn running_time(job: &Job) -> Option<Stopwatch> {
    let progress = &job.status.progress;
    let earlier_seconds = progress.ran_seconds.or((progress.starts == 1).then_some(0))?;
    Some(Stopwatch { earlier_seconds, since: progress.running_time.clone() })
}

/// For how long the run has been neither queued nor suspended.
pub fn active_time(job: &Job) -> Stopwatch {
    let progress = &job.status.progress;
    Stopwatch { earlier_seconds: progress.active_seconds, since: progress.active_time.clone() }
}

/// A length of time that may still be growing.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Stopwatch {
    earlier_seconds: u32,
    /// When it was last started, unless it has been stopped.
    since: Option<Time>,
}

impl Stopwatch {
    pub fn seconds_at(&self, time: Seconds) -> Seconds {
        Seconds::from(self.earlier_seconds) + seconds(&self.since).map_or(0, |since| (time - since).max(0))
    }
}
