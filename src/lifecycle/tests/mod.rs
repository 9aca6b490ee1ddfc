//! One story a test: a job, what happens to its pods, and what is decided.

mod concerns;
mod failures;
mod promises;
mod replacing;
mod training;

use std::sync::Arc;

use serde_json::json;

use super::*;
use crate::api::{Phase, Stage};
use crate::plan::fixtures::{manifest, planned};
use crate::protocol::{Cause, Counters, Failure, MemberId, Report};
use crate::scheduling::kueue::{Admission, Quota};

struct Story {
    job: Job,
    plan: Result<Plan, Vec<Problem>>,
    observed: Observed,
    outcomes: Outcomes,
    now: Seconds,
    wake: Option<Seconds>,
}

impl Story {
    fn new(spec: &str) -> Self {
        let controls = serde_json::from_value(manifest(spec)["spec"].clone()).unwrap();
        let job = Job { uid: "uid".into(), generation: 1, spec_hash: "a".into(), controls, ..Job::default() };
        Self {
            job,
            plan: Ok(planned(spec)),
            observed: Observed {
                live: true,
                default_queue: Some(DefaultQueue::Absent),
                ..Observed::default()
            },
            outcomes: Outcomes::default(),
            now: 1000,
            wake: None,
        }
    }

    /// A job of two replicas whose ranks have started.
    fn running(spec: &str) -> Self {
        let mut story = Self::new(&format!("replicas: 2, {spec}"));
        story.start();
        story
    }

    fn start(&mut self) {
        self.make_pods();
        self.each(|pod| pod.trainer = Trainer::Running);
        assert_eq!(self.after(1).status().phase, Some(Phase::Running));
    }

    fn make_pods(&mut self) {
        self.observed.pods.clear();
        let replicas = (0..400).find_map(|_| match self.decide(1).pop() {
            Some(Action::Create(replicas)) => Some(replicas),
            _ => None,
        });
        let TrainingJobStatus { run, attempt, .. } = self.job.status;
        let plan = self.plan.as_ref().unwrap();
        let pod = |replica| Pod {
            name: format!("demo-{replica}").into(),
            job_uid: "uid".into(),
            node: Some(format!("node{replica}").into()),
            scheduled_time: Some(self.now),
            grace_seconds: plan.policy.grace_seconds,
            policy: plan.agent.then(|| Box::new(plan.policy.clone())),
            agent_image: plan.agent_image().map(Into::into),
            run,
            attempt,
            member: Some(MemberId { replica, incarnation: 0 }),
            ..Pod::default()
        };
        self.observed.pods = replicas.unwrap().into_iter().map(pod).map(Arc::new).collect();
    }

    fn decide(&mut self, seconds: Seconds) -> Vec<Action> {
        self.now += seconds;
        let step = self.decision().expect("a live view must be enough");
        (self.job.status, self.wake) = (step.status, step.wake);
        step.actions
    }

    fn decision(&self) -> Result<Decision, Query> {
        let Self { job, plan, observed, outcomes, now, .. } = self;
        decide(Inputs { job, plan: plan.as_ref().map_err(Vec::as_slice), observed, outcomes, now: *now })
    }

    fn run(&self) -> Run {
        Run::from(self.status())
    }

    fn after(&mut self, seconds: Seconds) -> &mut Self {
        self.decide(seconds);
        self
    }

    /// Notices a break, and waits for all the evidence.
    fn settled(&mut self) -> &mut Self {
        self.after(0).after(10)
    }

    /// The seconds until the job next makes pods, if nothing else happens.
    fn seconds_until_pods(&mut self) -> Option<Seconds> {
        (0..1000).find(|second| creates(&self.decide((*second).min(1))))
    }

    fn pod(&mut self, replica: usize) -> &mut Pod {
        Arc::make_mut(&mut self.observed.pods[replica])
    }

    fn each(&mut self, change: impl Fn(&mut Pod)) {
        self.observed.pods.iter_mut().map(Arc::make_mut).for_each(change);
    }

    fn agents_report(&mut self, cause: Cause, exit_code: Option<i32>) {
        let ending = Failure {
            cause,
            replica: Some(1),
            rank: Some(1),
            exit_code,
            message: "at\nboom".into(),
            ..Failure::default()
        };
        let report = Report {
            counters: self.run().ledger.agents_counters(),
            ending: Some(ending),
            ..Report::default()
        };
        self.each(|pod| {
            (pod.trainer, pod.finished, pod.report) = (exited(1), true, Some(Box::new(report.clone())))
        });
    }

    fn status(&self) -> &TrainingJobStatus {
        &self.job.status
    }

    /// The phase, the last failure's reason and replica, the restarts and the disruptions.
    fn outcome(&self) -> (Phase, &str, Option<u32>, u32, u32) {
        let status = self.status();
        let (reason, replica) =
            status.failures.last().map_or(("", None), |last| (&*last.reason, last.replica));
        (status.phase.unwrap(), reason, replica, status.restarts, status.disruptions)
    }
}

fn exited(code: i32) -> Trainer {
    Trainer::Ended(Box::new(Exit { code, ..Exit::default() }))
}

fn note(reason: &str) -> Option<Box<Note>> {
    Some(Box::new(Note { reason: reason.into(), message: String::new() }))
}

fn creates(actions: &[Action]) -> bool {
    actions.iter().any(|action| matches!(action, Action::Create(_)))
}
