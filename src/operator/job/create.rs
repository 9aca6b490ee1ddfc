//! Makes an attempt's objects and pods.

use std::collections::VecDeque;

use futures::StreamExt;
use futures::future::join_all;
use futures::stream::FuturesUnordered;
use serde_json::Value;

use super::objects::{self, Maker, refusal};
use super::{CONCURRENT_PODS, workload};
use crate::api::HeldKind;
use crate::lifecycle::{Refusal, Run, SecretState, false_starts, training_sample};
use crate::plan::Plan;
use crate::render::{self, Attempt, Pods};
use crate::stored::StoredPod;

/// The pods that one job renders at a time, and those that it has in flight, each stay near this size.
const BATCH_BYTES: usize = 256 << 10;

/// What the numbers of the pods to make count.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Replica,
    Spare,
}

/// One pod's objects, as JSON.
struct Rendered {
    name: String,
    /// Its volume claims, each with its name.
    claims: Vec<(String, String)>,
    pod: String,
}

impl Rendered {
    fn bytes(&self) -> usize {
        self.pod.len() + self.claims.iter().map(|(_, json)| json.len()).sum::<usize>()
    }
}

impl Maker<'_> {
    /// Makes the attempt's objects, and the pods of these replicas.
    pub async fn create(self, replicas: &[u32], secret: &mut Option<SecretState>) -> Result<(), Refusal> {
        let number = self.status.attempt;
        let (early, last) = replicas.split_at(self.pods_before_headless_service(replicas.len()));
        let mut headless = render::headless_service(self.plan, number);
        let mut others = self.render(move |plan| Ok(render::held_objects(plan, number))).await?;
        if early.is_empty()
            && let Some(service) = headless.take()
        {
            others.insert(0, (HeldKind::Service, service));
        }
        let others = others.into_iter().map(|(kind, object)| objects::ensure(self.pass, kind, object));
        let (ensured, others) = tokio::join!(objects::ensure_secret(self, replicas), join_all(others));
        *secret = ensured?;
        let addresses = others.into_iter().collect::<Result<Vec<_>, _>>()?;
        let attempt = self.attempt(addresses.into_iter().flatten().next()).await?;
        if let Some(service) = headless {
            self.create_pods(&attempt, Kind::Replica, early).await?;
            objects::ensure(self.pass, HeldKind::Service, service).await?;
        }
        self.create_pods(&attempt, Kind::Replica, last).await?;
        // The gang can train without this.
        if let Err(error) = workload::tie_to_pods(self).await {
            tracing::warn!(%error, "if the job is deleted, its quota will go before its pods");
        }
        Ok(())
    }

    pub async fn attempt(self, leader_address: Option<String>) -> Result<Attempt, Refusal> {
        let run = Run::from(self.status);
        let lost = run.gang.replaced.iter().filter(|replaced| replaced.lost);
        Ok(Attempt {
            number: run.attempt_number,
            counters: run.ledger.agents_counters(),
            leader_address,
            placement: workload::placement(self).await?,
            replacements: run.replacements(),
            lost_replicas: lost.map(|replaced| replaced.replica).collect(),
            avoided_nodes: run.ledger.nodes.avoided,
            reach: self.status.training.as_ref().and_then(|training| training_sample(training).reach()),
            false_starts: false_starts(self.status.training.as_ref(), &self.status.failures),
        })
    }

    /// Kubernetes' endpoint controllers go through all of a Service's pods at each new one, which for a large gang
    /// is as much work as making them. So most of the missing pods are made before the Service.
    fn pods_before_headless_service(self, missing: usize) -> usize {
        // What ended the last attempt may have been a refusal of this very Service.
        let never_ran = self.status.attempt > 1 && self.status.start_time.is_none();
        // Without the agent, ranks look each other's names up as soon as they start.
        if self.plan.agent && !never_ran { missing.saturating_sub(100) } else { 0 }
    }

    /// One pod goes first and each success allows three more, so a refusal costs few requests.
    pub async fn create_pods(
        self,
        attempt: &Attempt,
        kind: Kind,
        mut numbers: &[u32],
    ) -> Result<(), Refusal> {
        let (mut rendered, mut sent) = (VecDeque::new(), FuturesUnordered::new());
        let (mut result, mut allowed) = (Ok(()), 1);
        loop {
            while allowed > 0 && result.is_ok() && !self.is_outdated() && !self.turn.should_yield() {
                if rendered.is_empty() && !numbers.is_empty() {
                    let (attempt, rest) = (attempt.clone(), numbers.to_vec());
                    match self.render(move |plan| render_batch(plan, &attempt, kind, &rest)).await {
                        Ok(batch) => rendered = batch,
                        Err(refusal) => result = Err(refusal),
                    }
                    numbers = &numbers[rendered.len()..];
                }
                let Some(next) = rendered.pop_front() else { break };
                let most_in_flight = (BATCH_BYTES / next.bytes()).min(CONCURRENT_PODS);
                self.turn.count_sent(next.bytes());
                sent.push(self.create_pod(next));
                allowed = if sent.len() < most_in_flight { allowed - 1 } else { 0 };
            }
            // Those on their way are awaited, so that the next decision knows of every pod.
            let Some(answer) = sent.next().await else { return result };
            result = result.and(answer);
            allowed = 3;
        }
    }

    /// A large gang takes long to make, and its job may be edited or deleted meanwhile.
    fn is_outdated(self) -> bool {
        let Some(latest) = self.cache.jobs.store.get(&self.key) else { return true };
        latest.metadata.uid != self.job.metadata.uid
            || latest.metadata.generation > self.job.metadata.generation
    }

    async fn create_pod(self, Rendered { name, claims, pod }: Rendered) -> Result<(), Refusal> {
        for (name, json) in claims {
            objects::ensure_claim(self.pass, &name, json).await?;
        }
        let pods = self.of::<StoredPod>();
        let made = match pods.create(pod).await {
            // An earlier request got through, though its answer did not.
            Err(error) if error.exists() => pods.get(&name).await,
            result => result,
        };
        self.cache.pods.lock().record_answer(&made.map_err(|error| refusal("Pod", &error))?);
        Ok(())
    }
}

/// The first few of these pods, as JSON.
fn render_batch(
    plan: &Plan,
    attempt: &Attempt,
    kind: Kind,
    numbers: &[u32],
) -> Result<VecDeque<Rendered>, Refusal> {
    let named = |object: Value| {
        (object["metadata"]["name"].as_str().unwrap_or_default().to_owned(), object.to_string())
    };
    let (pods, mut batch, mut bytes) = (Pods::new(plan, attempt), VecDeque::new(), 0);
    for &number in numbers {
        let pod = if kind == Kind::Spare { pods.spare(number) } else { pods.pod(number) };
        let (name, pod) = named(pod.map_err(|error| Refusal::Invalid(error.to_string()))?);
        // A job with spares has no claims.
        let next = Rendered { name, claims: render::volume_claims(plan, number).map(named).collect(), pod };
        bytes += next.bytes();
        batch.push_back(next);
        if bytes >= BATCH_BYTES {
            break;
        }
    }
    Ok(batch)
}
