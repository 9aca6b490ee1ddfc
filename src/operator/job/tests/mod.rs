//! The whole controller against an API server in memory, on a paused clock. A test plays the user and the kubelets.

mod code;
mod departures;
mod elastic;
mod faults;
mod isolation;
mod labels;
mod life;
mod promises;
mod replacing;
mod scheduling;
mod volume_claims;

use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::task::JoinHandle;

use super::{Metrics, PlanFn, control};
use crate::operator::api::Api;
use crate::operator::fake::{ApiServer, Call, Fault, in_seconds};
use crate::plan::Site;

const JOBS: &str = "trainingjobs";

struct Cluster {
    server: ApiServer,
    plan: PlanFn,
    operator: Option<JoinHandle<()>>,
}

impl Cluster {
    fn start() -> Self {
        Self::planning_with(Arc::new(|job, run, size| job.plan(run, size, &Site::default())))
    }

    fn planning_with(plan: PlanFn) -> Self {
        let mut cluster = Self { server: ApiServer::default(), plan, operator: None };
        cluster.restart_operator();
        cluster
    }

    fn stop_operator(&mut self) {
        if let Some(operator) = self.operator.take() {
            operator.abort();
        }
    }

    fn restart_operator(&mut self) {
        self.stop_operator();
        let (api, plan) = (Api::new(self.server.client()), self.plan.clone());
        let metrics = Metrics::new(&mut Default::default());
        let taints = Site::default().departure_taints();
        self.operator =
            Some(tokio::spawn(async move { control(api, &[None], &taints, plan, metrics, || {}).await }));
    }

    /// Creates a job that has the agent, with these changes.
    fn submit(&self, name: &str, changes: Value) {
        let spec = json!({"image": "i", "command": ["python", "train.py"]});
        let mut server = self.server.state();
        server.create(JOBS, json!({"metadata": {"name": name}, "spec": spec})).unwrap();
        server.patch(JOBS, name, &changes).unwrap();
    }

    fn add(&self, resource: &str, object: Value) {
        self.server.state().create(resource, object).unwrap();
    }

    fn patch(&self, resource: &str, name: &str, patch: Value) {
        self.server.state().patch(resource, name, &patch).unwrap();
    }

    fn delete_pod(&self, name: &str, grace_seconds: Option<u32>) {
        self.server.state().delete("pods", name, &json!({"gracePeriodSeconds": grace_seconds})).unwrap();
    }

    fn status(&self, job: &str) -> Value {
        self.server.state().get(JOBS, job)["status"].take()
    }

    fn names(&self, resource: &str) -> Vec<String> {
        self.server
            .state()
            .list(resource)
            .map(|object| object["metadata"]["name"].as_str().unwrap().into())
            .collect()
    }

    /// The names of a job's pods, whatever their labels.
    fn pods(&self, job: &str) -> Vec<String> {
        self.names("pods").into_iter().filter(|name| name.starts_with(&format!("{job}-"))).collect()
    }

    fn count(&self, wanted: impl Fn(&Call) -> bool) -> usize {
        self.server.state().calls.iter().filter(|call| wanted(call)).count()
    }

    /// Lets time pass until `holds` is true.
    async fn until(&self, what: &str, holds: impl Fn() -> bool) {
        let changed = self.server.state().changed.clone();
        let wait = async {
            while !holds() {
                changed.notified().await;
            }
        };
        if tokio::time::timeout(Duration::from_secs(300), wait).await.is_err() {
            let statuses: Vec<_> = self.names(JOBS).iter().map(|job| self.status(job).to_string()).collect();
            panic!("never saw {what}: {statuses:#?} {:?}", self.names("pods"));
        }
    }

    async fn reaches(&self, job: &str, phase: &str) {
        self.until(phase, || self.status(job)["phase"] == phase).await;
    }

    /// Waits for this many pods, starts their trainers, and waits for the job to be running.
    async fn runs(&self, job: &str, replicas: usize) -> Vec<String> {
        self.until("the pods", || self.pods(job).len() == replicas).await;
        let trainer = json!({"name": "trainer", "started": true, "state": {"running": {}}});
        let status = json!({"phase": "Running", "containerStatuses": [trainer]});
        for pod in self.pods(job) {
            self.patch("pods", &pod, json!({"spec": {"nodeName": "node"}, "status": status}));
        }
        self.reaches(job, "Running").await;
        self.pods(job)
    }

    /// Ends a pod's trainer. As a kubelet does, this removes the pod if it is being deleted.
    fn exit(&self, pod: &str, code: i32) {
        let trainer = json!({"name": "trainer", "state": {"terminated": {"exitCode": code, "finishedAt": in_seconds(0)}}});
        let phase = if code == 0 { "Succeeded" } else { "Failed" };
        self.patch("pods", pod, json!({"status": {"phase": phase, "containerStatuses": [trainer]}}));
        if self.is_deleted(pod) {
            self.delete_pod(pod, Some(0));
        }
    }

    fn is_deleted(&self, pod: &str) -> bool {
        self.server.state().get("pods", pod)["metadata"]["deletionTimestamp"].is_string()
    }
}

async fn pass(seconds: u64) {
    tokio::time::sleep(Duration::from_secs(seconds)).await;
}
