//! The model's operator: the real driver, over a cache that lags and requests that may be lost.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use futures::future::LocalBoxFuture;

use super::cache::Cache;
use super::cluster::{Cluster, Version};
use super::specs::Spec;
use super::{Sabotage, Verdict, promises};
use crate::api::TrainingJobStatus;
use crate::lifecycle::driver::{self, Planned, World};
use crate::lifecycle::{
    Action, DefaultQueue, Job, Observed, Outcomes, Pod, Query, Refusal, Run, Seconds, SpareRefusal, Urgency,
};
use crate::plan::Plan;
use crate::protocol::{MemberId, RuleAction};
use crate::render::{Attempt, orders};
use crate::scheduling::kueue::{self, Admission, Quota, WorkloadState};

pub type Shared<T> = Rc<RefCell<T>>;

#[derive(Default)]
pub struct Operator {
    pub cache: Shared<Cache>,
    pass: Option<LocalBoxFuture<'static, Result<Option<Seconds>, Stop>>>,
    pub wake: Option<Seconds>,
}

enum Stop {
    /// A request was lost or met a conflict, or the operator has crashed.
    Failed,
    BrokenPromise(String),
}

impl From<String> for Stop {
    fn from(broken: String) -> Self {
        Self::BrokenPromise(broken)
    }
}

impl Operator {
    pub fn is_busy(&self) -> bool {
        self.pass.is_some()
    }

    /// Begins a pass, and takes it as far as its first write.
    pub fn begin(&mut self, cluster: &Shared<Cluster>) -> Verdict {
        let spec = cluster.borrow().spec;
        let (cluster, cache) = (cluster.clone(), self.cache.clone());
        let mut world =
            Pass { cluster, cache, version: 0, spec, size: None, plans_at: BTreeMap::new(), is_fresh: false };
        self.pass = Some(Box::pin(async move { driver::pass(&mut world).await }));
        self.write()
    }

    /// Sends the next write, and goes on to the one after it.
    pub fn write(&mut self) -> Verdict {
        let pass = self.pass.as_mut().unwrap();
        let Poll::Ready(result) = pass.as_mut().poll(&mut Context::from_waker(Waker::noop())) else {
            return Ok(());
        };
        self.pass = None;
        match result {
            Ok(wake) => self.wake = wake,
            Err(Stop::Failed) => self.wake = Some(0),
            Err(Stop::BrokenPromise(broken)) => return Err(broken),
        }
        Ok(())
    }
}

struct Pass {
    cluster: Shared<Cluster>,
    cache: Shared<Cache>,
    /// The job's version, spec and size at the last look.
    version: usize,
    spec: Spec,
    size: Option<u32>,
    plans_at: BTreeMap<u32, bool>,
    /// Whether the next look follows a read from the API server.
    is_fresh: bool,
}

impl Pass {
    /// Lets all else happen before a write. In a storm the write may be lost, or the operator may crash.
    async fn before_write(&mut self) -> Result<(), Stop> {
        let mut has_paused = false;
        std::future::poll_fn(|_| {
            if std::mem::replace(&mut has_paused, true) { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
        let cluster = &mut *self.cluster.borrow_mut();
        match if cluster.stormy { cluster.rng.u8(..250) } else { u8::MAX } {
            0..10 => Err(Stop::Failed),
            10 => {
                cluster.may_train_again = true;
                *self.cache.borrow_mut() = Cache::restarted(cluster);
                Err(Stop::Failed)
            }
            _ => Ok(()),
        }
    }

    /// Returns whether the quota allowed them all.
    async fn create(&mut self, plan: &Plan, attempt: &Attempt, pods: Vec<Pod>) -> Result<bool, Stop> {
        for pod in pods {
            self.before_write().await?;
            let made = self.cluster.borrow_mut().create_pod(pod, orders(plan, attempt))?;
            let Some(made) = made else { return Ok(false) };
            self.cache.borrow_mut().pods.entry(made.uid.clone()).or_insert(Arc::new(made));
        }
        Ok(true)
    }

    /// An action that is one request, or one for each of its pods.
    fn perform(&mut self, action: Action, outcomes: &mut Option<Outcomes>) -> Verdict {
        let cluster = &mut *self.cluster.borrow_mut();
        let now = cluster.now;
        match action {
            Action::Delete(pods) => {
                pods.iter().for_each(|pod| cluster.edit_pod(&pod.uid, |node| node.delete(now)))
            }
            Action::Stop(pods) => {
                pods.iter().for_each(|pod| cluster.edit_pod(&pod.uid, |node| node.pod.has_deadline = true))
            }
            Action::Release(held) => {
                cluster.release(&held)?;
                outcomes.get_or_insert_default().released = held;
            }
            Action::CreateWorkload if cluster.workload == Admission::Absent => {
                let elastic = &self.spec.plan(None).elastic;
                cluster.counts =
                    Some(Quota { least: elastic.least(), most: elastic.pods(), ..Quota::default() });
                cluster.set_workload(Admission::Waiting(String::new()));
            }
            Action::UpdateWorkload(WorkloadState::Vacated)
                if matches!(cluster.workload, Admission::Evicted(_)) =>
            {
                promises::before_freeing_quota(cluster)?;
                cluster.set_workload(Admission::Waiting(String::new()));
            }
            Action::CreateWorkload | Action::UpdateWorkload(_) | Action::EnsureSupportingObjects => {}
            action => panic!("the model has no {action:?}"),
        }
        Ok(())
    }
}

impl World for Pass {
    type Error = Stop;

    fn now(&self) -> Seconds {
        self.cluster.borrow().now
    }

    async fn look(&mut self, observed: &mut Observed) -> Result<(Job, Planned), Stop> {
        let (cluster, cache) = (&mut *self.cluster.borrow_mut(), &mut *self.cache.borrow_mut());
        let lag =
            if cluster.stormy && !std::mem::take(&mut self.is_fresh) { cluster.rng.usize(..6) } else { 0 };
        cache.watch(cluster, lag);
        if cluster.rng.bool() {
            cache.call_agents(cluster);
        }
        let Version { job, spec, .. } = &cluster.versions[cache.job_version];
        let mut job = Job::clone(job);
        if self.spec != *spec {
            self.plans_at.clear();
        }
        (self.version, self.spec, self.size) = (cache.job_version, *spec, job.size());
        let planned = if job.is_over() { Err(Arc::default()) } else { spec.planned(job.size()) };
        observed.pods = Vec::from_iter(cache.pods.values().cloned());
        for pod in observed.pods.iter_mut().filter(|pod| pod.has_ended() && pod.departure.is_some()) {
            Arc::make_mut(pod).departure = None;
        }
        if let Some(sabotage) = cluster.sabotage {
            distort(sabotage, &mut job, observed);
        }
        let workload = match cluster.sabotage {
            Some(Sabotage::ObeysOnlyTheLabelsQueue) => kueue::held(&spec.plan(None)),
            _ => job.workload(planned.as_deref().ok()),
        };
        observed.admission = workload.map(|_| match cluster.workload_is_readable {
            true => cluster.workload.clone(),
            false => Admission::Unknown("forbidden".into()),
        });
        observed.quota =
            if observed.admission.is_some() && cluster.workload_is_readable { cluster.counts } else { None };
        observed.plans_at.clone_from(&self.plans_at);
        Ok((job, planned))
    }

    async fn answer(&mut self, query: Query, observed: &mut Observed) -> Result<(), Stop> {
        match query {
            Query::LiveView => {
                (self.is_fresh, observed.live, self.cache.borrow_mut().is_stalled) = (true, true, false)
            }
            Query::DefaultQueue => observed.default_queue = Some(DefaultQueue::Absent),
            Query::MissingCode => observed.missing_code = Some(None),
            Query::PlansAt(size) => {
                let is_sabotaged = self.cluster.borrow().sabotage == Some(Sabotage::TakesAnySize);
                self.plans_at.insert(size, is_sabotaged || self.spec.planned(Some(size)).is_ok());
            }
        }
        Ok(())
    }

    async fn save(
        &mut self,
        _: &TrainingJobStatus,
        new: &TrainingJobStatus,
        _: Urgency,
    ) -> Result<bool, Stop> {
        self.before_write().await?;
        let cluster = &mut *self.cluster.borrow_mut();
        if self.version + 1 != cluster.versions.len() && cluster.sabotage != Some(Sabotage::OverwritesStatus)
        {
            return Err(Stop::Failed);
        }
        cluster.save_status(new.clone())?;
        self.cache.borrow_mut().job_version = cluster.versions.len() - 1;
        Ok(true)
    }

    async fn reread_job(&mut self) -> Result<bool, Stop> {
        self.before_write().await?;
        let latest = self.cluster.borrow().versions.len() - 1;
        self.cache.borrow_mut().job_version = latest;
        Ok(latest != self.version)
    }

    fn forget(&mut self, pods: &[Arc<Pod>]) {
        self.cache.borrow_mut().pods.retain(|uid, _| pods.iter().all(|pod| pod.uid != *uid));
    }

    async fn act(
        &mut self,
        status: &TrainingJobStatus,
        actions: Vec<Action>,
    ) -> Result<Option<Outcomes>, Stop> {
        let mut outcomes: Option<Outcomes> = None;
        for action in actions {
            if !matches!(
                action,
                Action::Create(_) | Action::Replace(_) | Action::CreateSpares(_) | Action::Assign { .. }
            ) {
                self.before_write().await?;
                self.perform(action, &mut outcomes)?;
                continue;
            }
            let (run, plan) = (Run::from(status), self.spec.plan(self.size));
            let attempt = Attempt {
                counters: run.ledger.agents_counters(),
                replacements: run.replacements(),
                ..Attempt::first()
            };
            let resize_count = attempt.replacements.resize_count;
            let pod = Pod {
                job_uid: self.cluster.borrow().versions[self.version].job.uid.as_str().into(),
                run: status.run,
                attempt: status.attempt,
                creation_time: self.now(),
                template_hash: plan.is_replaceable().then(Box::default),
                grace_seconds: plan.policy.grace_seconds,
                policy: plan.agent.then(|| Box::new(plan.policy.clone())),
                agent_image: plan.agent_image().map(Into::into),
                ..Pod::default()
            };
            let replica = |replica| {
                let member @ MemberId { incarnation, .. } = attempt.replacements.member(replica);
                let name = format!("job-{replica}-{resize_count}x{incarnation}").into();
                Pod { name, resize_count, member: Some(member), ..pod.clone() }
            };
            let spare = |number| Pod {
                name: format!("job-spare{number}-0").into(),
                spare: Some(number),
                ..pod.clone()
            };
            let outcomes = outcomes.get_or_insert_default();
            match action {
                Action::Create(replicas) | Action::Replace(replicas) => {
                    let were_made =
                        self.create(&plan, &attempt, replicas.into_iter().map(replica).collect()).await?;
                    outcomes.refusal = (!were_made).then(|| Refusal::Denied("exceeded quota".into()));
                }
                Action::CreateSpares(numbers) => {
                    let were_made =
                        self.create(&plan, &attempt, numbers.into_iter().map(spare).collect()).await?;
                    outcomes.spare_refusal =
                        (!were_made).then(|| SpareRefusal::Refused("exceeded quota".into()));
                }
                Action::Assign { pods, .. } => {
                    for (pod, replica) in pods {
                        self.before_write().await?;
                        self.cluster.borrow_mut().edit_pod(&pod.uid, |node| {
                            (node.pod.member, node.pod.resize_count) =
                                (Some(attempt.replacements.member(replica)), resize_count);
                            node.assignment = Some((replica, orders(&plan, &attempt)));
                        });
                    }
                }
                _ => unreachable!(),
            }
        }
        Ok(outcomes)
    }
}

/// Changes what a decision sees, so that it acts as if one of its rules were missing.
fn distort(sabotage: Sabotage, job: &mut Job, observed: &mut Observed) {
    let progress = &mut job.status.progress;
    let pods = observed.pods.iter_mut().map(Arc::make_mut);
    match (sabotage, &mut progress.stopping) {
        (Sabotage::OperatorDoesNotAwaitADeadNode, _) => {
            let lost = pods.filter(|pod| pod.unreachable_time.is_some());
            lost.for_each(|pod| pod.finished |= pod.deletion_time.is_some());
        }
        (Sabotage::IgnoresReports, _) => pods.for_each(|pod| pod.report = None),
        (Sabotage::IgnoresRules, _) => {
            let endings = pods.filter_map(|pod| pod.report.as_mut()?.ending.as_mut());
            endings.for_each(|ending| ending.action = ending.action.and(Some(RuleAction::ReplaceNode)));
        }
        (Sabotage::TrustsItsCache, _) => observed.live = true,
        (Sabotage::TrustsAnyExitZero, _) => progress.agent = true,
        (Sabotage::TakesAnyNewHashForAnEdit, _) => {
            job.generation += i64::from(job.status.spec_hash.as_ref() != Some(&job.spec_hash))
        }
        (Sabotage::IgnoresALateSuccess, Some(stopping)) => stopping.superseded = true,
        (Sabotage::CountsOnlyStartsThatItSaw, Some(stopping)) => stopping.starts = 0,
        _ => {}
    }
}
