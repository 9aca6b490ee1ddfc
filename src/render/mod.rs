//! From a plan to Kubernetes objects, without I/O. They are JSON, so that fields newer than our libraries survive.

mod avoidance;
mod installer;
mod place;
mod pod;
mod support;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::net::IpAddr;

use serde_json::{Value, json};

pub use self::place::Place;
pub use self::pod::{Pods, template_hash};
pub use self::support::{
    VOLUME_CLAIM, headless_service, held_objects, secret, supporting_objects, volume_claims,
};
use crate::api::ASSIGNMENT_ANNOTATION;
use crate::plan::Plan;
use crate::protocol::{
    Assignment, COORDINATION_PORT, Counters, Facts, Orders, Reach, Rendezvous, Replacements, ResolveError,
    STATUS_PORT,
};

/// The label that holds a pod's attempt id.
pub const ATTEMPT_ID_LABEL: &str = "muster.dev/gang";
/// The annotation that carries edits to the failure policy into a running pod.
pub const POLICY_ANNOTATION: &str = "muster.dev/policy";
/// The annotation that says which agent a pod was made with. A webhook may rewrite the image in its spec.
pub const AGENT_IMAGE_ANNOTATION: &str = "muster.dev/agent-image";
/// The annotation that holds a pod's [`template_hash`].
pub const TEMPLATE_HASH_ANNOTATION: &str = "muster.dev/template-hash";

/// What sets one attempt's pods apart, or those that replace some of them.
#[derive(Clone, Debug, Default)]
pub struct Attempt {
    pub number: u32,
    /// The run's counters so far.
    pub counters: Counters,
    /// The ClusterIP of the leader's Service.
    pub leader_address: Option<String>,
    /// What Kueue's admission adds, as a pod template.
    pub placement: Value,
    pub avoided_nodes: Vec<String>,
    pub replacements: Replacements,
    /// The replicas whose earlier pods are on a lost node.
    pub lost_replicas: BTreeSet<u32>,
    pub reach: Option<Reach>,
    pub false_starts: u32,
}

impl Attempt {
    /// A run's first attempt, with nothing that only a cluster can give.
    pub fn first() -> Self {
        Self { number: 1, ..Self::default() }
    }

    /// The place of this replica's latest pod.
    pub fn place(&self, plan: &Plan, replica: u32) -> Place {
        let (resize_count, member) =
            (self.replacements.resize_count, Some(self.replacements.member(replica)));
        Place { run: plan.identity.run, attempt: self.number, resize_count, member, spare: None }
    }
}

pub fn orders(plan: &Plan, attempt: &Attempt) -> Orders {
    let name = plan.may_have_peers().then(|| plan.identity.leader_service());
    let rendezvous = Rendezvous {
        attempt_id: plan.identity.attempt_id(attempt.number),
        replicas: plan.replicas,
        leader: attempt.leader_address.iter().cloned().chain(name).collect(),
        port: COORDINATION_PORT,
        status_port: STATUS_PORT,
        // The token guards the ranks' last lines. Whoever knows the UID can already read them in the job's status.
        status_token: plan.identity.uid.clone(),
    };
    Orders {
        rendezvous,
        policy: plan.policy.clone(),
        counters: attempt.counters,
        work: plan.work.clone(),
        replaceable: plan.is_replaceable() && plan.replicas > 1,
        replacements: attempt.replacements.clone(),
        metrics: plan.metrics.clone(),
        logs: plan.logs.clone(),
        reach: attempt.reach,
        checkpoints: plan.checkpoints.clone(),
        false_starts: attempt.false_starts,
    }
}

/// The merge patch that makes a running pod this replica. `spare` is its number, if it was made as one.
pub fn assignment(
    plan: &Plan,
    attempt: &Attempt,
    replica: u32,
    spare: Option<u32>,
    leader: Option<IpAddr>,
) -> Result<Value, ResolveError> {
    let facts = Facts::new(plan.identity.hosts(plan.replicas), &[]).at(replica, 0, plan.work.slots);
    let env = plan.container.wiring.iter().map(|set| Ok((set.name.clone(), set.value.render(&facts)?)));
    let env = env.collect::<Result<_, ResolveError>>()?;
    let assignment = Assignment { replica, orders: orders(plan, attempt), env, leader };
    let mut metadata = Place { spare, ..attempt.place(plan, replica) }.metadata(&plan.identity);
    metadata["annotations"][ASSIGNMENT_ANNOTATION] = json!(json!(assignment).to_string());
    Ok(json!({"metadata": metadata}))
}
