//! Brings pods into a gang that exists: replacements, spares, and running pods that have a new place.

use std::net::IpAddr;
use std::sync::Arc;

use serde_json::{Value, json};

use super::create::Kind;
use super::objects::{self, Maker};
use super::try_each;
use crate::api::HeldKind;
use crate::lifecycle::{Pod, Refusal};
use crate::plan::Plan;
use crate::render::{self, Attempt};

impl Maker<'_> {
    /// Makes these pods. Returns false, having made none, if they would differ from the others.
    pub async fn join(self, kind: Kind, numbers: &[u32]) -> Result<bool, Refusal> {
        let Some(attempt) = self.present_attempt().await? else { return Ok(false) };
        self.create_pods(&attempt, kind, numbers).await.and(Ok(true))
    }

    /// Tells pods their places. Returns false, having told none, if the orders are for another kind of pod.
    pub async fn assign(self, pods: Vec<(Arc<Pod>, u32)>, leader: Option<IpAddr>) -> Result<bool, Refusal> {
        let Some(attempt) = self.present_attempt().await? else { return Ok(false) };
        let attempt = &attempt;
        let tell = |(pod, replica): (Arc<Pod>, u32)| async move {
            let (attempt, spare) = (attempt.clone(), pod.spare);
            let render = move |plan: &Plan| {
                render::assignment(plan, &attempt, replica, spare, leader)
                    .map_err(|error| Refusal::Invalid(error.to_string()))
            };
            let patch = self.render(render).await?;
            let refusal = |error| Refusal::Failed(format!("Cannot give pod {} its place: {error}", pod.name));
            self.patch_pod(pod.clone(), patch).await.map_err(refusal)
        };
        // The leader stops the ranks as soon as it hears, so it hears last.
        let (leaders, members): (Vec<_>, Vec<_>) = pods.into_iter().partition(|(_, replica)| *replica == 0);
        try_each(members, tell).await?;
        try_each(leaders, tell).await.and(Ok(true))
    }

    /// What the attempt's pods are rendered with now, unless today's would differ from those that it has.
    async fn present_attempt(self) -> Result<Option<Attempt>, Refusal> {
        let (plan, number) = (self.plan, self.status.attempt);
        let render = move |plan: &Plan| Ok((render::template_hash(plan), render::held_objects(plan, number)));
        let (hash, held) = self.render(render).await?;
        let attempt_id = plan.identity.attempt_id(number);
        let pods = self.cache.pods.lock().pods(&self.key);
        if pods.iter().any(|pod| *pod.attempt_id == attempt_id && pod.template_hash.as_deref() != Some(&hash))
        {
            return Ok(None);
        }
        // A PodGroup must not ask for more pods than an edit has left the gang, and KAI's follows the start timeout.
        let is_editable =
            |kind| kind == HeldKind::KaiGroup || (plan.elastic.is_given && objects::is_group(kind));
        for (kind, group) in held.into_iter().filter(|(kind, _)| is_editable(*kind)) {
            objects::ensure(self.pass, kind, group).await?;
        }
        // The operator may not read a Service, but a patch that changes nothing shows it.
        let service =
            self.objects(HeldKind::Service).patch::<Value>(&plan.identity.leader_service(), &json!({})).await;
        let service =
            service.map_err(|error| Refusal::Failed(format!("Cannot find the leader's Service: {error}")))?;
        self.attempt(service.as_ref().and_then(objects::address)).await.map(Some)
    }
}
