//! One pod of a job.

use std::fmt;
use std::sync::Arc;

use serde::Serialize;

use crate::api::MAIN_CONTAINER;
use crate::lifecycle::{Pod, Seconds, Trainer};

/// A pod that is a replica, or was one.
#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PodView {
    pub replica: u32,
    pub name: Arc<str>,
    pub node: Option<Box<str>>,
    pub state: PodState,
    /// What more there is to say of its state. It may be empty.
    pub detail: String,
    pub obstacle: Option<Obstacle>,
    pub failing_sidecar: Option<FailingSidecar>,
    pub trainer: TrainerState,
    /// The trainer, or the init container that failed and so kept the trainer from starting.
    pub log_container: String,
    pub has_agent: bool,
    /// Whether all its containers have ended.
    pub is_finished: bool,
    pub is_deleted: bool,
    /// Whether its attempt has ended, or will once the operator has seen the last change.
    pub is_superseded: bool,
}

/// A pod that waits for a place in the gang.
#[derive(Serialize)]
pub struct SpareView {
    pub name: Arc<str>,
    pub node: Option<Box<str>>,
    pub trainer: TrainerState,
}

/// A pod's state in a word. A large gang is shown in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum PodState {
    Disrupted,
    Exited,
    Meeting,
    Running,
    Starting,
    Stopping,
    Succeeded,
    Unreachable,
    Unscheduled,
}

/// The state of a pod's main container, as its kubelet last reported it.
#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
pub enum TrainerState {
    Waiting,
    Running,
    Ended,
}

/// What keeps a pod from starting.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Obstacle {
    VolumeClaim,
    NoNode,
    Image,
    Other,
}

/// A sidecar that has failed, and is down or keeps the trainer from starting.
#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct FailingSidecar {
    pub name: String,
    pub exit_code: i32,
    pub exit_time: Seconds,
    /// Whether it has yet to be started again.
    pub is_down: bool,
    pub last_lines: String,
}

impl PodView {
    pub(super) fn new(pod: &Pod, replica: u32, is_superseded: bool) -> Self {
        let (state, detail) = state(pod);
        let failed_init_container = pod.exit().and_then(|exit| exit.init_container.as_deref());
        Self {
            replica,
            name: Arc::from(&*pod.name),
            node: pod.node.clone(),
            state,
            detail,
            obstacle: obstacle(pod),
            failing_sidecar: failing_sidecar(pod),
            trainer: TrainerState::of(pod),
            log_container: failed_init_container.unwrap_or(MAIN_CONTAINER).into(),
            has_agent: pod.policy.is_some(),
            is_finished: pod.finished,
            is_deleted: pod.is_deleted(),
            is_superseded,
        }
    }

    pub fn has_log(&self) -> bool {
        self.trainer.has_log()
    }

    /// Whether its trainer has ended, or will never start.
    pub fn has_ended(&self) -> bool {
        self.is_finished || self.trainer == TrainerState::Ended
    }
}

impl SpareView {
    pub(super) fn new(pod: &Pod) -> Self {
        Self { name: Arc::from(&*pod.name), node: pod.node.clone(), trainer: TrainerState::of(pod) }
    }
}

impl TrainerState {
    fn of(pod: &Pod) -> Self {
        match pod.trainer {
            Trainer::Waiting(_) => Self::Waiting,
            Trainer::Meeting | Trainer::Running => Self::Running,
            Trainer::Ended(_) => Self::Ended,
        }
    }

    pub fn has_log(self) -> bool {
        self != Self::Waiting
    }
}

impl fmt::Display for PodState {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        fmt::Debug::fmt(self, out)
    }
}

fn state(pod: &Pod) -> (PodState, String) {
    let rejection = if pod.exit().is_none() { pod.rejection.as_ref() } else { None };
    if let Some(note) = pod.disruption.as_ref().or(rejection) {
        return (PodState::Disrupted, note.reason.clone());
    }
    match &pod.trainer {
        Trainer::Ended(exit) if exit.code == 0 => (PodState::Succeeded, String::new()),
        Trainer::Ended(exit) => (PodState::Exited, format!("code {}", exit.code)),
        _ if pod.unreachable_time.is_some() => (PodState::Unreachable, "its node does not answer".into()),
        _ if pod.is_deleted() || pod.has_deadline => (PodState::Stopping, String::new()),
        Trainer::Waiting(why) => {
            let state = if pod.node.is_none() { PodState::Unscheduled } else { PodState::Starting };
            (state, why.as_deref().unwrap_or_default().into())
        }
        Trainer::Meeting => (PodState::Meeting, "waiting for the rest of the gang".into()),
        Trainer::Running => (PodState::Running, String::new()),
    }
}

/// The words are Kubernetes' own. Its scheduler has no code for a missing claim, and each of the kubelet's codes for an
/// image that it cannot get, such as `ErrImagePull`, has `Image` in it.
fn obstacle(pod: &Pod) -> Option<Obstacle> {
    let Trainer::Waiting(why) = &pod.trainer else { return None };
    let why = why.as_ref().or(pod.unmounted.as_ref())?;
    Some(if why.to_lowercase().contains("persistentvolumeclaim") {
        Obstacle::VolumeClaim
    } else if pod.node.is_none() {
        Obstacle::NoNode
    } else if why.contains("Image") {
        Obstacle::Image
    } else {
        Obstacle::Other
    })
}

fn failing_sidecar(pod: &Pod) -> Option<FailingSidecar> {
    if pod.has_ended() {
        return None;
    }
    let exit = pod.failing_sidecar()?;
    Some(FailingSidecar {
        name: exit.name.clone(),
        exit_code: exit.code,
        exit_time: exit.time,
        is_down: exit.is_down,
        last_lines: exit.last_lines.clone(),
    })
}

/// Whether it is on a node that is heard from, whose kubelet has reported neither its start nor an obstacle.
pub fn is_unreported(pod: &Pod) -> bool {
    pod.trainer == Trainer::Waiting(None)
        && pod.node.is_some()
        && pod.unreachable_time.is_none()
        && !pod.finished
}
