//! Does what was decided.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::api::{self, Result};
use super::job::{self, StoredJob};
use super::pod::{self, StoredPod};
use super::{Context, creation, lock, queue};
use crate::api::{Held, HeldKind, Phase, TrainingJobStatus};
use crate::lifecycle::{Action, Event, Pod, Refusal};
use crate::plan::Plan;
use crate::render::POLICY_ANNOTATION;
use crate::scheduling::kueue::{Standing, Workload};
use crate::scheduling::type_of;

/// Requests in flight for one job.
pub const CONCURRENT_PODS: usize = 32;

/// Everything that an action may need.
pub struct Hands<'a> {
    pub context: &'a Context,
    pub job: &'a StoredJob,
    pub status: &'a TrainingJobStatus,
    pub plan: Option<&'a Plan>,
    pub workload: Option<Workload>,
}

/// What the next decision must hear of, since no watch will tell it.
#[derive(Default)]
pub struct News {
    pub refusal: Option<Refusal>,
    pub released: Vec<Held>,
    pub has_secret: bool,
}

impl Hands<'_> {
    /// Returns news if the job should be decided on again at once.
    pub async fn perform(&self, actions: Vec<Action>) -> Result<Option<News>> {
        let mut news: Option<News> = None;
        for action in actions {
            match (action, self.plan) {
                (Action::Delete(pods), _) => self.for_each(pods, |pod| self.delete(pod)).await?,
                (Action::Stop(pods), _) => {
                    self.for_each(pods, |pod| self.patch(pod, json!({"spec": {"activeDeadlineSeconds": 1}})))
                        .await?
                }
                (Action::Amend(pods), Some(plan)) => {
                    let annotations = json!({POLICY_ANNOTATION: json!(plan.policy).to_string()});
                    self.for_each(pods, |pod| {
                        self.patch(pod, json!({"metadata": {"annotations": annotations}}))
                    })
                    .await?;
                }
                (Action::Release(held), _) => {
                    for object in &held {
                        self.release(object).await?;
                    }
                    news.get_or_insert_default().released = held;
                }
                (Action::Tell(standing), _) => {
                    queue::tell(self.context, self.workload.as_ref(), standing).await?
                }
                (Action::Enqueue, Some(plan)) => {
                    news.get_or_insert_default().refusal = queue::enqueue(self.context, plan).await.err()
                }
                (Action::Create(replicas), Some(plan)) => {
                    let news = news.get_or_insert_default();
                    news.refusal = creation::create(self, plan, &replicas, &mut news.has_secret).await.err();
                }
                (Action::DeleteJob, _) => {
                    self.context
                        .api
                        .delete::<IgnoredAny>(&self.job.path(), self.job.metadata.uid.as_deref())
                        .await?;
                    return Ok(None);
                }
                (Action::Amend(_) | Action::Enqueue | Action::Create(_), None) => {}
            }
        }
        Ok(news)
    }

    async fn for_each<F: Future<Output = Result<()>>>(
        &self,
        pods: Vec<Arc<Pod>>,
        act: impl Fn(Arc<Pod>) -> F,
    ) -> Result<()> {
        futures::stream::iter(pods).map(Ok).try_for_each_concurrent(CONCURRENT_PODS, act).await
    }

    async fn delete(&self, pod: Arc<Pod>) -> Result<()> {
        let path = api::path(pod::KIND, self.job.namespace(), &pod.name);
        let deleted: Option<StoredPod> = self.context.api.delete(&path, Some(&pod.uid)).await?;
        deleted.inspect(|pod| lock(&self.context.index).anticipate(pod));
        Ok(())
    }

    async fn patch(&self, pod: Arc<Pod>, mut patch: Value) -> Result<()> {
        patch["metadata"]["uid"] = json!(pod.uid);
        let path = api::path(pod::KIND, self.job.namespace(), &pod.name);
        let patched: Option<StoredPod> = self.context.api.patch(&path, &patch).await?;
        patched.inspect(|pod| lock(&self.context.index).anticipate(pod));
        Ok(())
    }

    async fn release(&self, held: &Held) -> Result<()> {
        let path = api::path(type_of(held.kind), self.job.namespace(), &held.name);
        match self.status.phase {
            // Kueue keeps a finished Workload as a record, and frees its quota.
            Some(phase) if phase.is_finished() && held.kind == HeldKind::Workload => {
                let standing = Standing::Finished { succeeded: phase == Phase::Succeeded };
                queue::tell(self.context, self.context.api.find(&path).await?.as_ref(), standing).await
            }
            _ => self.context.api.delete::<IgnoredAny>(&path, None).await.map(drop),
        }
    }
}

/// Each Event is its own object: merging repeats would keep the first failure's lines and drop the later ones.
pub async fn publish(context: &Context, job: &StoredJob, event: Event) {
    let metadata = &job.metadata;
    let event = json!({
        "apiVersion": "events.k8s.io/v1",
        "kind": "Event",
        "metadata": {"generateName": format!("{}-", metadata.name.as_deref().unwrap_or_default()), "namespace": metadata.namespace},
        "regarding": {"apiVersion": job::KIND.0, "kind": job::KIND.1, "name": metadata.name, "namespace": metadata.namespace, "uid": metadata.uid},
        "eventTime": MicroTime(Timestamp::now()),
        "type": if event.warning { "Warning" } else { "Normal" },
        "action": "Reconcile",
        "reason": event.reason,
        "note": event.note,
        "reportingController": "muster.dev/operator",
        "reportingInstance": "muster",
    });
    if let Err(error) = context.api.create::<IgnoredAny>(event).await {
        tracing::warn!(%error, "cannot publish an Event");
    }
}
