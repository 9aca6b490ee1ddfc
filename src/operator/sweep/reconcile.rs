//! One pass over a sweep: read it and its trials' jobs, decide, save the status, and then act.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use kube::runtime::controller::Action as Next;
use kube::{Resource, ResourceExt};
use parking_lot::Mutex;
use serde::de::IgnoredAny;
use serde_json::json;

use super::Key;
use super::metrics::Metrics;
use super::trials::{Seen, Trials};
use crate::api::{Phase, TrainingSweepStatus, Trial, TrialState};
use crate::json::{merge, without_nulls};
use crate::lifecycle::Event;
use crate::operator::api::{Api, Error, Result};
use crate::operator::metrics::Share;
use crate::operator::{events, jittered, now};
use crate::stored::{StoredJob, StoredSweep};
use crate::sweep::{self, Action, Decision, Observed, SweepPlan, Switch, TrialJob};

const RETRY_AFTER_CONFLICT: Duration = Duration::from_millis(200);
const RETRY_AFTER_ERROR: Duration = Duration::from_secs(10);
/// A trial that has lost its label is no longer watched, so a sweep with active trials is also reconciled this often.
const RECHECK_INTERVAL: Duration = Duration::from_secs(60);

pub struct Reconciler {
    pub api: Api,
    pub trials: Trials,
    metrics: Metrics,
    states: Mutex<HashMap<Key, SweepState>>,
    /// Parsing a spec takes many times its size, so one sweep is planned at a time.
    planning: tokio::sync::Mutex<()>,
}

/// What one pass over a sweep leaves for the next.
#[derive(Default)]
struct SweepState {
    /// The latest, until a trial has been created.
    refusal: Option<Refusal>,
    gauge: Option<Share>,
}

/// Why a trial's job could not be created.
#[derive(Clone)]
struct Refusal {
    sweep_uid: Option<String>,
    trial: String,
    why: String,
    /// Whether the job itself is at fault, so that trying again is no use.
    is_final: bool,
}

impl Reconciler {
    pub fn new(api: Api, metrics: Metrics) -> Self {
        let (trials, states, planning) = Default::default();
        Self { api, trials, metrics, states, planning }
    }

    pub fn forget(&self, sweep: &Key) {
        self.states.lock().remove(sweep);
    }

    /// The jobs of the active trials. One that the watch has not shown is asked for, so that none is missed.
    async fn observe(
        &self,
        sweep: &StoredSweep,
        status: &TrainingSweepStatus,
    ) -> Result<BTreeMap<String, Seen>> {
        let (namespace, mut jobs) = (&sweep.metadata.namespace, BTreeMap::new());
        let api = self.api.of::<StoredJob>(namespace.as_deref());
        let is_own = |seen: &Seen| seen.sweep.extra.uid == sweep.metadata.uid;
        for name in status.trials.iter().filter(|trial| trial.state.is_active()).map(|trial| &trial.trial) {
            let seen = match self.trials.get(namespace, name).filter(is_own) {
                Some(seen) => Some(seen),
                None => api.find(name).await?.as_ref().and_then(Seen::new),
            };
            jobs.extend(seen.filter(is_own).map(|seen| (name.clone(), seen)));
        }
        Ok(jobs)
    }

    async fn create(&self, sweep: &StoredSweep, name: String, json: String) -> Result<()> {
        let jobs = self.api.of::<StoredJob>(sweep.metadata.namespace.as_deref());
        let created = jobs.create::<IgnoredAny>(json).await;
        let mut states = self.states.lock();
        let state = states.entry(Key::from_obj(sweep)).or_default();
        let Err(error @ Error::Refused(status)) = &created else {
            state.refusal = None;
            return created.map(drop);
        };
        let why = match status.code {
            409 => format!("waiting for another job named {name} to go"),
            _ => format!("the API server refused {name}: {}", status.message),
        };
        let is_final = error.is_malformed();
        state.refusal = Some(Refusal { sweep_uid: sweep.uid(), trial: name, why: why.clone(), is_final });
        // A conflict brings the next pass at once, which fails the trial.
        Err(if is_final { Error::Outdated } else { Error::Failed(why) })
    }
}

pub async fn reconcile(known: Arc<StoredSweep>, reconciler: Arc<Reconciler>) -> Result<Next> {
    let Reconciler { api, metrics, states, planning, .. } = &*reconciler;
    let key = Key::from_obj(&known);
    let sweeps = api.of::<StoredSweep>(known.metadata.namespace.as_deref());
    let found = sweeps.find::<StoredSweep>(&key.name).await?;
    let Some(sweep) = found.filter(|sweep| sweep.metadata.deletion_timestamp.is_none()).map(Arc::new) else {
        return Ok(Next::await_change());
    };
    let before = Arc::new(sweep.status().map_err(Error::other)?);
    let jobs = reconciler.observe(&sweep, &before).await?;
    let mut observed = Observed {
        generation: sweep.metadata.generation.unwrap_or_default(),
        jobs: jobs.iter().map(|(name, seen)| (name.clone(), seen.job.clone())).collect(),
        refusal: None,
    };
    let is_pending = |name: &String| {
        before.trials.iter().any(|trial| trial.trial == *name && trial.state == TrialState::Pending)
    };
    let refusal = states.lock().get(&key).and_then(|state| state.refusal.clone());
    match refusal.filter(|refusal| refusal.sweep_uid == sweep.metadata.uid && is_pending(&refusal.trial)) {
        Some(Refusal { trial, why, is_final: true, .. }) => {
            _ = observed.jobs.entry(trial).or_insert(TrialJob::rejected(why))
        }
        waiting => observed.refusal = waiting.map(|refusal| refusal.why),
    }
    let (Decision { status, actions }, new_jobs) = {
        let _turn = planning.lock().await;
        let (sweep, before, now) = (sweep.clone(), before.clone(), now().as_second());
        let deciding = tokio::task::spawn_blocking(move || decide(&sweep, &before, &observed, now));
        deciding.await.map_err(Error::other)?
    };
    if status != *before {
        sweeps.set_status::<IgnoredAny>(&sweep.metadata, &status).await?;
        metrics.saved(&before, &status);
        if let Some(phase) = status.phase.filter(|phase| phase.is_finished() && before.phase != status.phase)
        {
            let event = Event {
                warning: phase == Phase::Failed,
                reason: format!("{phase:?}"),
                note: status.message.clone(),
            };
            events::publish(api, &sweep.object_ref(&()), event).await;
        }
    }
    states.lock().entry(key.clone()).or_default().gauge = status.phase.map(|phase| metrics.count(phase));
    // If one trial cannot be stopped or released, the others still are.
    let (trials, mut outcome) = (api.of::<StoredJob>(key.namespace.as_deref()), Ok(()));
    for (index, action) in actions {
        let (Action::Switch(switch), name) = (action, &status.trials[index].trial) else { continue };
        // The version keeps a request that has been delayed from undoing a later one.
        let mut patch = switch.patch();
        patch["metadata"]["resourceVersion"] = json!(jobs.get(name).map(|seen| seen.version.to_string()));
        outcome = outcome.and(trials.patch::<IgnoredAny>(name, &patch).await.map(drop));
    }
    outcome?;
    for (name, json) in new_jobs {
        reconciler.create(&sweep, name, json).await?;
    }
    // A sweep that has failed can have pending trials, which only an edit starts.
    let will_start = status.pending > 0 && !status.phase.is_some_and(Phase::is_finished);
    Ok(if will_start || status.running > 0 { Next::requeue(RECHECK_INTERVAL) } else { Next::await_change() })
}

/// The decision, and the name and the JSON of each job to create.
fn decide(
    sweep: &StoredSweep,
    before: &TrainingSweepStatus,
    observed: &Observed,
    now: i64,
) -> (Decision, Vec<(String, String)>) {
    let plan = match sweep.plan(before) {
        Ok(plan) => plan,
        Err(problems) => {
            let status = sweep::refuse(before.clone(), &problems, observed.generation, now);
            return (Decision { status, actions: Vec::new() }, Vec::new());
        }
    };
    let decision = sweep::decide(&plan, before, observed, now);
    let creations = decision.actions.iter().filter(|(_, action)| *action == Action::Create);
    // Each job to create is held as text, so only some are made in one pass.
    let trials = creations.take(sweep::MAX_NEW_TRIALS).map(|(index, _)| &decision.status.trials[*index]);
    let new_jobs = trials.map(|trial| (trial.trial.clone(), held_job(sweep, &plan, trial))).collect();
    (decision, new_jobs)
}

fn held_job(sweep: &StoredSweep, plan: &SweepPlan, trial: &Trial) -> String {
    let mut job = sweep::manifest(plan, &trial.trial, &trial.parameters);
    merge(&mut job, &without_nulls(&Switch::Hold.patch()));
    job["metadata"]["ownerReferences"] = json!([sweep.controller_owner_ref(&())]);
    job["metadata"]["ownerReferences"][0]["blockOwnerDeletion"] = true.into();
    job.to_string()
}

pub fn retry(sweep: Arc<StoredSweep>, error: &Error, _: Arc<Reconciler>) -> Next {
    if error.code() == Some(409) {
        return Next::requeue(RETRY_AFTER_CONFLICT);
    }
    tracing::warn!(%error, sweep = sweep.name_any(), namespace = sweep.namespace(), "the pass over a sweep failed");
    Next::requeue(jittered(RETRY_AFTER_ERROR))
}
