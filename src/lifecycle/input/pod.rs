//! The little that decisions need to know of a pod.

use crate::lifecycle::{NEVER, Seconds};
use crate::protocol::{Failure, MemberId, Policy, Report, Sample};

/// How long a trainer is given to end, once its pod is due to be gone, when no kubelet confirms that it has.
pub const CONFIRMATION_SECONDS: Seconds = 30;
/// How long a pod waits for its code, which is uploaded only after its job has been created.
const CODE_SECONDS: Seconds = 300;
/// How long 0.1.0's agent runs its ranks without hearing from its gang. Later ones go by the lost timeout.
const SILENCE_SECONDS: u32 = 60;
const SILENCE_MARGIN_SECONDS: Seconds = 5;
/// How long a node has been silent, at least, when Kubernetes marks its pods unready with its default settings.
const NODE_MONITOR_SECONDS: Seconds = 40;
/// How long a pod may stay unready before its node counts as lost. A kubelet that only restarts is back sooner.
const UNREACHABLE_SECONDS: Seconds = 45;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Pod {
    pub name: Box<str>,
    pub uid: Box<str>,
    /// Its owner's UID, or empty if it has none.
    pub job_uid: Box<str>,
    pub run: u32,
    pub attempt: u32,
    pub attempt_id: Box<str>,
    /// The place that it was last told. A spare has none. The job's status may have given it another since.
    pub member: Option<MemberId>,
    /// How many resizes came before it was told that place.
    pub resize_count: u32,
    /// Its number, if it was made as a spare. Its trainer then shows as running once it is set up.
    pub spare: Option<u32>,
    pub creation_time: Seconds,
    pub node: Option<Box<str>>,
    /// The taint by which its node has given notice that it is going.
    pub departure: Option<Box<str>>,
    pub scheduled_time: Option<Seconds>,
    pub trainer: Trainer,
    /// Whether another container is running.
    pub sidecars: bool,
    /// The last failure of another container while the trainer ran, or that of one which keeps it from starting.
    pub sidecar_exit: Option<Box<SidecarExit>>,
    /// The objects that its volumes need, while those are not mounted.
    pub unmounted: Option<Box<str>>,
    /// Whether its phase is Succeeded or Failed.
    pub finished: bool,
    /// Whether the operator has stopped it, by setting its `activeDeadlineSeconds`.
    pub has_deadline: bool,
    pub grace_seconds: u32,
    /// When its grace period ends, if it is being deleted.
    pub deletion_time: Option<Seconds>,
    /// Whether it no longer exists, and this is the last that was seen of it.
    pub gone: bool,
    /// Since when its node has not been heard from.
    pub unreachable_time: Option<Seconds>,
    /// Its `DisruptionTarget` or `TerminatedByKueue` condition.
    pub disruption: Option<Box<Note>>,
    /// Why the kubelet refused or ended it.
    pub rejection: Option<Box<Note>>,
    /// The agent's termination message, or its latest answer while it runs.
    pub report: Option<Box<Report>>,
    /// Whether its agent answered when it was last asked. Only a leader's is noted.
    pub answers: bool,
    /// The gang's training progress, which comes the same ways as `report`.
    pub sample: Option<Box<Sample>>,
    /// Where its agent answers, if it has one.
    pub address: Option<std::net::IpAddr>,
    /// The failure policy that its agent has been given.
    pub policy: Option<Box<Policy>>,
    /// The image that its agent comes from.
    pub agent_image: Option<Box<str>>,
    /// The hash of its template. Only a pod whose agent can wait for a replacement has one.
    pub template_hash: Option<Box<str>>,
    /// Shows when its image's tag has moved to another image.
    pub image_id: Option<Box<str>>,
}

/// The state of the main container.
#[derive(Clone, Debug, PartialEq)]
pub enum Trainer {
    /// With what keeps it from starting, if anything does.
    Waiting(Option<Box<str>>),
    /// Its agent is waiting for the rest of the gang.
    Meeting,
    Running,
    Ended(Box<Exit>),
}

/// How the main container ended, or the init container that kept it from starting.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Exit {
    pub code: i32,
    pub out_of_memory: bool,
    /// [`NEVER`] for an exit that the kubelet made up, for a container that it did not start.
    pub time: Seconds,
    /// Its last lines, unless the agent left a report.
    pub message: String,
    pub init_container: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct SidecarExit {
    pub name: String,
    pub code: i32,
    pub time: Seconds,
    /// Whether it has yet to be started again.
    pub is_down: bool,
    pub last_lines: String,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Note {
    pub reason: String,
    pub message: String,
}

impl Default for Trainer {
    fn default() -> Self {
        Self::Waiting(None)
    }
}

impl Pod {
    /// The replica that it was last told to be.
    pub fn replica(&self) -> Option<u32> {
        Some(self.member?.replica)
    }

    /// Whether it was last told to be a replica that has had another pod before it.
    pub fn is_replacement(&self) -> bool {
        self.member.is_some_and(|member| member.incarnation > 0)
    }

    /// The end of its name, which tells it from its job's other pods.
    pub fn short_name(&self) -> &str {
        self.name.rmatch_indices('-').nth(1).map_or(&self.name, |(dash, _)| &self.name[dash + 1..])
    }

    pub fn exit(&self) -> Option<&Exit> {
        match &self.trainer {
            Trainer::Ended(exit) => Some(exit),
            _ => None,
        }
    }

    /// Whether its trainer has ended, or the pod is gone and so will never say.
    pub fn has_ended(&self) -> bool {
        self.gone || self.finished || self.exit().is_some()
    }

    /// Whether its trainer container was started, and has ended.
    pub fn has_run(&self) -> bool {
        self.exit().is_some_and(|exit| exit.time != NEVER) && !self.was_refused()
    }

    /// From when its trainer is taken to have ended, which is 0 if it has. A dead node never confirms that. So for a
    /// deleted pod it is 30 s after the grace period or, if that is later, when a cut-off agent has killed its ranks.
    pub fn ranks_gone_by(&self) -> Seconds {
        let grace_end = match self.deletion_time {
            _ if self.has_ended() => return 0,
            Some(grace_end) => grace_end,
            None => return NEVER,
        };
        // An agent that was cut off before the deletion stops its ranks only when it gives up on its peers.
        let grace = Seconds::from(self.grace_seconds);
        let cut_time = self
            .unreachable_time
            .map_or(NEVER, |marked| marked - NODE_MONITOR_SECONDS)
            .min(grace_end - grace);
        let self_fenced = self.policy.as_deref().map_or(0, |policy| {
            let silence = longest_lost_seconds(policy).max(SILENCE_SECONDS);
            cut_time + Seconds::from(silence) + SILENCE_MARGIN_SECONDS + grace
        });
        self_fenced.max(grace_end + CONFIRMATION_SECONDS)
    }

    /// For how long its ranks can outlast the stopping of its peers, if it never hears that it was deleted.
    pub fn fence_seconds(&self) -> Seconds {
        let lost = self.policy.as_deref().map_or(0, longest_lost_seconds);
        Seconds::from(lost) + SILENCE_MARGIN_SECONDS + Seconds::from(self.grace_seconds)
    }

    pub fn exited_zero(&self) -> bool {
        self.exit().is_some_and(|exit| exit.code == 0)
    }

    /// Whether its startup probe has passed, or it has succeeded. Except in a spare, that shows that its ranks started.
    pub fn has_started(&self) -> bool {
        self.trainer == Trainer::Running || self.exited_zero()
    }

    /// Whether its agent has been in a whole gang.
    pub fn has_met(&self) -> bool {
        self.has_started() || self.report.as_ref().is_some_and(|report| report.started_at.is_some())
    }

    /// Why its agent exited, if it has said so.
    pub fn ending(&self) -> Option<&Failure> {
        self.report.as_ref()?.ending.as_ref()
    }

    /// Why its agent exited, if that was the end of the whole attempt and not of this pod alone.
    pub fn gang_ending(&self) -> Option<&Failure> {
        self.report.as_ref().filter(|report| !report.alone)?.ending.as_ref()
    }

    pub fn is_deleted(&self) -> bool {
        self.gone || self.deletion_time.is_some()
    }

    /// Whether something other than its trainer ended it, or soon will. A trainer may exit 0 on SIGTERM.
    pub fn was_interrupted(&self) -> bool {
        self.is_deleted()
            || self.rejection.is_some()
            || self.departure.is_some()
            || (self.disruption.is_some() && self.has_ended())
    }

    /// A sidecar that has failed, and is down or keeps the trainer from starting.
    pub fn failing_sidecar(&self) -> Option<&SidecarExit> {
        self.sidecar_exit
            .as_deref()
            .filter(|exit| exit.is_down || matches!(self.trainer, Trainer::Waiting(_)))
    }

    /// Whether the kubelet turned it away. It may make up an exit for containers that never ran.
    pub fn was_refused(&self) -> bool {
        self.rejection.as_ref().is_some_and(|note| {
            let ended_for_a_limit = matches!(&*note.reason, "Evicted" | "DeadlineExceeded");
            !ended_for_a_limit || self.exit().is_none() || note.message.starts_with("Pod was rejected")
        })
    }

    /// Whether it is on a node whose kubelet has not said that its trainer has ended.
    pub fn is_unconfirmed(&self) -> bool {
        self.node.is_some() && !self.finished && self.exit().is_none()
    }

    pub fn was_force_deleted(&self) -> bool {
        self.gone && self.is_unconfirmed()
    }

    /// When to give up on its node, if that has gone silent.
    pub fn lost_time(&self) -> Option<Seconds> {
        if self.has_ended() { None } else { Some(self.unreachable_time? + UNREACHABLE_SECONDS) }
    }

    /// About when its node fell silent, if its gang gave it up at this time.
    pub fn silent_since(&self, given_up: Seconds) -> Seconds {
        let by_agents = given_up - self.policy.as_deref().map_or(0, |policy| policy.lost_seconds().into());
        self.unreachable_time.map_or(by_agents, |marked| by_agents.min(marked - NODE_MONITOR_SECONDS))
    }

    /// When its job's code must exist, if it is waiting for a volume.
    pub fn code_deadline(&self) -> Option<Seconds> {
        if self.unmounted.is_none() || self.is_deleted() {
            None
        } else {
            Some(self.scheduled_time? + CODE_SECONDS)
        }
    }

    /// The policy to give its agent, if the job's has been edited. The grace period is the pod's own, for good.
    pub fn edited_policy(&self, policy: &Policy) -> Option<Policy> {
        let given = self.policy.as_deref()?;
        let former = Some(longest_lost_seconds(given)).filter(|former| *former > policy.lost_seconds());
        let edited = Policy {
            grace_seconds: given.grace_seconds,
            former_lost_timeout_seconds: former,
            ..policy.clone()
        };
        Some(edited).filter(|edited| edited != given)
    }

    /// Whether it has ended without success, or soon will.
    pub fn has_failed(&self) -> bool {
        self.was_interrupted() || (self.has_ended() && !self.exited_zero())
    }
}

fn longest_lost_seconds(policy: &Policy) -> u32 {
    policy.lost_seconds().max(policy.former_lost_timeout_seconds.unwrap_or(0))
}
