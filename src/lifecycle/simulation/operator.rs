//! The model's operator: a cache that lags, the real decisions, and their writes one at a time.

use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::sync::Arc;

use super::cluster::{Cluster, Version};
use super::node::Container;
use super::{Sabotage, Verdict, promises};
use crate::api::TrainingJobStatus;
use crate::lifecycle::{
    Action, Decision, Job, NO_REPLICA, Observed, Pod, Refusal, Role, Seconds, SpareRefusal, Step, Urgency,
    agents_counters, decide, replacements, urgency,
};
use crate::protocol::Orders;
use crate::render::{Attempt, orders};
use crate::scheduling::kueue::{self, Admission, Quota, WorkloadState};

enum Write {
    /// Goes through only if the job is still at this version, as do the writes behind it.
    Status(usize, Option<Box<TrainingJobStatus>>),
    /// Not a request: the cache lets go of these deleted pods.
    Forget(Vec<Box<str>>),
    Create(Box<(Pod, Orders)>),
    CreateSpare(Box<(Pod, Orders)>),
    Assign(Box<(Arc<Pod>, Orders)>),
    CreateWorkload(Quota),
    Other(Action),
}

#[derive(Default)]
pub struct Operator {
    writes: VecDeque<Write>,
    /// How far its watches have come. It has none on pods until it has listed them.
    job_version: usize,
    job_uid: String,
    pod_events: Option<usize>,
    pods: BTreeMap<Box<str>, Arc<Pod>>,
    /// How its last actions went.
    feedback: Observed,
    pub wake: Option<Seconds>,
}

impl Operator {
    pub fn is_busy(&self) -> bool {
        !self.writes.is_empty()
    }

    fn has_feedback(&self) -> bool {
        self.feedback.refusal.is_some()
            || self.feedback.spare_refusal.is_some()
            || !self.feedback.released.is_empty()
    }

    pub fn decide(&mut self, cluster: &mut Cluster) {
        let lag = if cluster.stormy { cluster.rng.usize(..6) } else { 0 };
        let live = cluster.sabotage == Some(Sabotage::TrustsItsCache);
        if !self.try_to_decide(cluster, lag, live) {
            assert!(self.try_to_decide(cluster, 0, true), "a live view must be enough");
        }
        self.feedback = Observed::default();
    }

    fn watch(&mut self, cluster: &mut Cluster, lag: usize) {
        if cluster.sabotage != Some(Sabotage::TrustsLabels) {
            // The operator looks a vanished pod up by its name, and puts its label back.
            cluster.nodes_mut().for_each(|node| node.has_label = true);
            cluster.publish_pods();
        }
        self.job_version = self.job_version.max((cluster.versions.len() - 1).saturating_sub(lag / 2));
        let events = &cluster.pod_events;
        // A backup is restored to a cluster whose operator starts afresh.
        let is_restored = std::mem::replace(&mut self.job_uid, cluster.job.uid.clone()) != cluster.job.uid;
        let (Some(from), false) = (self.pod_events, is_restored) else {
            let listed = cluster.nodes().filter(|node| node.has_label && !node.pod.gone);
            self.pods = listed.map(|node| (node.pod.uid.clone(), Arc::new(node.pod.clone()))).collect();
            self.pod_events = Some(events.len());
            return;
        };
        let to = from.max(events.len().saturating_sub(lag * 3));
        for pod in &events[from..to] {
            let mut pod = Pod::clone(pod);
            if pod.gone
                && cluster.nodes().any(|node| node.pod.uid == pod.uid && node.has_label && !node.pod.gone)
            {
                continue;
            }
            if let Some(old) = self.pods.get(&pod.uid) {
                pod.report = pod.report.or(old.report.clone());
                pod.answers = old.answers;
                if cluster.sabotage != Some(Sabotage::ForgetsABegunGracePeriod) {
                    pod.deletion_time = pod.deletion_time.max(old.deletion_time);
                }
            }
            self.pods.insert(pod.uid.clone(), Arc::new(pod));
        }
        self.pod_events = Some(to);
    }

    /// Asks the agents for their reports, and has them wait for a replacement. Returns whether a report is new.
    pub fn call_agents(&mut self, cluster: &mut Cluster) -> bool {
        let (now, is_open) = (cluster.now, cluster.port_is_open);
        let is_replacing = cluster.job.status.progress.replacing_time.is_some();
        let mut is_new = false;
        for node in cluster.nodes() {
            let answers = is_open && node.container == Container::Running && !node.cut.contains(&now);
            if let Some(pod) = self.pods.get_mut(&node.pod.uid).filter(|pod| pod.answers != answers) {
                Arc::make_mut(pod).answers = answers;
                is_new |= cluster.job.status.progress.seated_time.is_some();
            }
        }
        for gang in cluster.gangs.iter_mut().filter(|_| is_open) {
            let mut asks_members = true;
            gang.nodes
                .iter()
                .filter(|node| node.pod.replica == 0 && node.container == Container::Running)
                .for_each(|leader| {
                    asks_members = leader.cut.contains(&now)
                        || leader.agent.as_ref().is_some_and(|agent| {
                            !agent.report().silent.is_empty() || agent.report().pause.is_some()
                        });
                });
            for node in gang
                .nodes
                .iter_mut()
                .filter(|node| node.container == Container::Running && !node.cut.contains(&now))
            {
                let Some((pod, agent)) = self.pods.get_mut(&node.pod.uid).zip(node.agent.as_mut()) else {
                    continue;
                };
                agent.was_polled = true;
                if is_replacing {
                    agent.keep_waiting();
                }
                if (pod.replica == 0 || asks_members) && pod.report.as_deref() != Some(&agent.report()) {
                    Arc::make_mut(pod).report = Some(Box::new(agent.report()));
                    is_new = true;
                }
            }
        }
        is_new
    }

    fn try_to_decide(&mut self, cluster: &mut Cluster, lag: usize, live: bool) -> bool {
        self.watch(cluster, lag);
        if cluster.rng.bool() {
            self.call_agents(cluster);
        }
        let Version { job: stored, spec, .. } = cluster.versions[self.job_version].clone();
        let plan = spec.plan(stored.size());
        let (mut job, mut pods) = (stored.clone(), Vec::from_iter(self.pods.values().cloned()));
        for pod in pods.iter_mut().filter(|pod| pod.has_ended() && pod.departure.is_some()) {
            Arc::make_mut(pod).departure = None;
        }
        if let Some(sabotage) = cluster.sabotage {
            distort(sabotage, Rc::make_mut(&mut job), &mut pods);
        }
        let workload = match cluster.sabotage {
            Some(Sabotage::ObeysOnlyTheLabelsQueue) => kueue::held(plan),
            _ => job.workload((!job.is_over()).then_some(plan)),
        };
        let admission = workload.map(|_| match cluster.workload_is_readable {
            true => cluster.workload.clone(),
            false => Admission::Unknown("forbidden".into()),
        });
        let quota = cluster.counts.filter(|_| admission.is_some() && cluster.workload_is_readable);
        let observed = Observed { pods, live, admission, quota, ..self.feedback.clone() };
        let Decision::Proceed(step) = decide(&job, Ok(plan), &observed, cluster.now) else { return false };

        let gone = observed.pods.iter().filter(|pod| pod.gone && !step.needs_deleted_pods());
        let forget = Write::Forget(gone.map(|pod| pod.uid.clone()).collect());
        let Step { status, actions, wake } = *step;
        self.wake = wake;
        let changed = (urgency(&stored.status, &status) != Urgency::None).then(|| Box::new(status.clone()));
        self.writes.extend([Write::Status(self.job_version, changed), forget]);
        let attempt = Attempt {
            counters: agents_counters(&status),
            replacements: replacements(&status),
            ..Attempt::first()
        };
        let seating = attempt.replacements.resize_count;
        let pod = Pod {
            job_uid: job.uid.as_str().into(),
            run: status.run,
            attempt: status.attempt,
            creation_time: cluster.now,
            template_hash: plan.is_replaceable().then(Box::default),
            grace_seconds: plan.policy.grace_seconds,
            policy: plan.agent.then(|| Box::new(plan.policy.clone())),
            agent_image: plan.agent_image().map(Into::into),
            ..Pod::default()
        };
        let create = |replica| {
            let incarnation = attempt.replacements.member(replica).incarnation;
            let name = format!("job-{replica}-{seating}x{incarnation}").into();
            Write::Create(Box::new((
                Pod { name, seating, replica, incarnation, ..pod.clone() },
                orders(plan, &attempt),
            )))
        };
        let create_spare = |number| {
            let (name, spare) = (format!("job-spare{number}-0").into(), Some(number));
            let pod = Pod { name, spare, role: Role::Spare, replica: NO_REPLICA, ..pod.clone() };
            Write::CreateSpare(Box::new((pod, orders(plan, &attempt))))
        };
        for action in actions {
            match action {
                Action::Create(replicas) | Action::Replace(replicas) => {
                    self.writes.extend(replicas.into_iter().map(create))
                }
                Action::CreateSpares(numbers) => self.writes.extend(numbers.into_iter().map(create_spare)),
                Action::Assign { pods, .. } => {
                    self.writes.extend(
                        pods.into_iter().map(|pod| Write::Assign(Box::new((pod, orders(plan, &attempt))))),
                    );
                }
                Action::CreateWorkload => {
                    let (least, most) = (plan.elastic.least(), plan.elastic.pods());
                    self.writes.push_back(Write::CreateWorkload(Quota { least, most, ..Quota::default() }));
                }
                other => self.writes.push_back(Write::Other(other)),
            }
        }
        true
    }

    /// Sends the next write. In a storm it may be lost, or be the last before a crash.
    pub fn write(&mut self, cluster: &mut Cluster) -> Verdict {
        let fault = if cluster.stormy { cluster.rng.u8(..250) } else { u8::MAX };
        let is_stale = |version| {
            version + 1 != cluster.versions.len() && cluster.sabotage != Some(Sabotage::OverwritesStatus)
        };
        match self.writes.pop_front() {
            None => {}
            _ if fault < 10 => self.writes.clear(),
            Some(Write::Status(version, _)) if is_stale(version) => self.writes.clear(),
            Some(Write::Status(_, status)) => status.map_or(Ok(()), |status| cluster.save_status(*status))?,
            Some(Write::Forget(uids)) => self.pods.retain(|uid, _| !uids.contains(uid)),
            Some(Write::Create(wanted)) => {
                let was_made = cluster.create_pod(wanted.0, wanted.1)?;
                if !was_made {
                    self.feedback.refusal = Some(Refusal::Denied("exceeded quota".into()));
                    self.writes.clear();
                }
            }
            Some(Write::CreateSpare(wanted)) => {
                let was_made = cluster.create_pod(wanted.0, wanted.1)?;
                self.feedback.spare_refusal =
                    (!was_made).then(|| SpareRefusal::Refused("exceeded quota".into()));
            }
            Some(Write::Assign(wanted)) => {
                let (pod, orders) = *wanted;
                cluster.edit_pod(&pod.uid, |node| {
                    let Pod { replica, incarnation, .. } = *pod;
                    let seating = orders.replacements.resize_count;
                    node.pod = Pod { role: Role::Replica, seating, replica, incarnation, ..node.pod.clone() };
                    node.assignment = Some((replica, orders));
                });
            }
            Some(Write::CreateWorkload(_)) if cluster.workload != Admission::Absent => {}
            Some(Write::CreateWorkload(counts)) => {
                cluster.counts = Some(counts);
                cluster.set_workload(Admission::Waiting(String::new()));
            }
            Some(Write::Other(action)) => self.perform(action, cluster)?,
        }
        if fault == 10 {
            cluster.may_train_again = true;
            *self = Self { job_version: cluster.versions.len() - 1, ..Self::default() };
        } else if !self.is_busy() && self.has_feedback() {
            self.decide(cluster);
        }
        Ok(())
    }

    fn perform(&mut self, action: Action, cluster: &mut Cluster) -> Verdict {
        let now = cluster.now;
        match action {
            Action::Delete(pods) => {
                pods.iter().for_each(|pod| cluster.edit_pod(&pod.uid, |node| node.delete(now)))
            }
            Action::Stop(pods) => {
                pods.iter().for_each(|pod| cluster.edit_pod(&pod.uid, |node| node.pod.stopping = true))
            }
            Action::Release(held) => {
                cluster.release(&held)?;
                self.feedback.released = held;
            }
            Action::UpdateWorkload(WorkloadState::Vacated)
                if matches!(cluster.workload, Admission::Evicted(_)) =>
            {
                promises::before_freeing_quota(cluster)?;
                cluster.set_workload(Admission::Waiting(String::new()));
            }
            Action::UpdateWorkload(_) => {}
            Action::PatchPolicy(_)
            | Action::Create(_)
            | Action::Replace(_)
            | Action::CreateSpares(_)
            | Action::Assign { .. }
            | Action::CreateWorkload
            | Action::AllowAvoidedNodes
            | Action::Unlabel(_)
            | Action::JoinDefaultQueue
            | Action::DeleteJob => {
                panic!("the model has no {action:?}")
            }
        }
        Ok(())
    }
}

/// Changes what a decision sees, so that it acts as if one of its rules were missing.
fn distort(sabotage: Sabotage, job: &mut Job, pods: &mut [Arc<Pod>]) {
    let progress = &mut job.status.progress;
    let pods = pods.iter_mut().map(Arc::make_mut);
    match (sabotage, &mut progress.stopping) {
        (Sabotage::OperatorDoesNotAwaitADeadNode, _) => {
            let lost = pods.filter(|pod| pod.unreachable_time.is_some());
            lost.for_each(|pod| pod.finished |= pod.deletion_time.is_some());
        }
        (Sabotage::IgnoresReports, _) => pods.for_each(|pod| pod.report = None),
        (Sabotage::TrustsAnyExitZero, _) => progress.agent = true,
        (Sabotage::TakesAnyNewHashForAnEdit, _) => {
            job.generation += i64::from(job.status.spec_hash.as_ref() != Some(&job.spec_hash))
        }
        (Sabotage::IgnoresALateSuccess, Some(stopping)) => stopping.superseded = true,
        (Sabotage::CountsOnlyStartsThatItSaw, Some(stopping)) => stopping.starts = 0,
        _ => {}
    }
}
