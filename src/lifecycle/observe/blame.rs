//! Which of a broken gang's many failures came first, and what it costs.

use super::holdup::Holdup;
use super::image_platform::{self, Image};
use crate::api::{self, ConcernType, FailurePolicy, FailureRecord, RuleAction};
use crate::lifecycle::input::text;
use crate::lifecycle::{MAX_COUNT, Note, Pod, Reason, Remedy, Replica, Seconds, Trainer, time};
use crate::protocol::{Cause, Charge, Evidence, Failure, MemberId, Policy, Sample, Suspect};

/// How long to wait for a disruption to show. A disrupted pod's peers can fail before its own status says why.
const SETTLE_SECONDS: Seconds = 3;
/// How long a pod that its peers have named gets to show what became of it.
const NAMED_POD_SECONDS: Seconds = 10;
/// How long a broken gang's pod may still show as running before its node is taken for lost. A live one ends sooner.
const SILENT_POD_SECONDS: Seconds = 45;
/// How long after a sidecar's failure a rank's may be owed to it.
const SIDECAR_SECONDS: Seconds = 60;

#[derive(Clone, Debug, Default)]
pub struct Blame {
    pub reason: Reason,
    pub charge: Charge,
    pub replica: Option<u32>,
    pub rank: Option<u32>,
    pub exit_code: Option<i32>,
    pub message: String,
    pub suspect: Option<Box<Suspect>>,
    pub concern: Option<ConcernType>,
    /// What a rule or the concern says to do. It is in the `charge` already.
    pub action: Option<RuleAction>,
    pub evidence: Evidence,
    /// For how long after the break better evidence may still come.
    pub patience: Seconds,
}

impl Blame {
    pub fn of_gang(reason: Reason, charge: Charge, message: String) -> Self {
        Self { reason, charge, message, ..Self::default() }
    }

    fn of_pod(pod: &Replica, reason: Reason, charge: Charge, message: &str) -> Self {
        Self { replica: Some(pod.replica), ..Self::of_gang(reason, charge, message.into()) }
    }

    fn of_silent(pod: &Replica) -> Self {
        Self { patience: SILENT_POD_SECONDS, ..Self::of_pod(pod, Reason::NodeLost, Charge::Excused, "") }
    }

    fn of_exit(pod: &Replica, cause: Cause, code: i32, message: &str, policy: &Policy) -> Self {
        let blame = Self::of_pod(pod, cause.into(), policy.charge(cause, Some(code)), message);
        Self { exit_code: Some(code), patience: SETTLE_SECONDS, ..blame }
    }

    /// The replica that it counts against.
    pub fn culprit(&self) -> Option<u32> {
        self.suspect.as_ref().filter(|suspect| suspect.blamed).map(|suspect| suspect.replica).or(self.replica)
    }

    pub fn node_at_fault(&self) -> Option<bool> {
        match self.evidence.node_at_fault {
            _ if self.concern == Some(ConcernType::ProgramError) => Some(false),
            // The evidence is then of a rank that only waited for the suspect.
            _ if self.culprit() != self.replica && self.action.is_none() => None,
            None if self.action == Some(RuleAction::ReplaceNode) => Some(true),
            known => known,
        }
    }

    /// The same as a `ProgramError`, if it only repeats the failure `before` it. `node` is where it happened.
    pub fn after(self, before: Option<&FailureRecord>, node: Option<&str>, given: &FailurePolicy) -> Self {
        // A user who has chosen a number of restarts wants them.
        let Some(before) = before.filter(|_| given.max_restarts.is_none()) else { return self };
        let signature = before.signature.as_deref().and_then(|name| name.parse().ok());
        let earlier = Evidence { signature, step: before.step, ..Evidence::default() };
        let is_on_other_node = node.zip(before.node.as_deref()).is_some_and(|(now, then)| now != then);
        if !self.evidence.repeats(&earlier, is_on_other_node) {
            return self;
        }
        let policy = Policy { rules: given.rules.clone(), ..Policy::default() };
        let action = policy.action_after_program_error(self.action);
        Self {
            concern: Some(ConcernType::ProgramError),
            action,
            charge: Charge::Charged.after(action),
            ..self
        }
    }

    /// Its entry in the status, less the time, the pod, and whether it was charged. The suspect is among `pods`.
    pub fn record(&self, pods: &[Replica]) -> FailureRecord {
        let suspect = self.suspect.clone().map(|suspect| {
            let Suspect { rank, replica, incarnation, blamed, location, stack } = suspect.bounded();
            let pod = pods.iter().find(|pod| pod.id() == MemberId { replica, incarnation });
            api::Suspect {
                rank: rank.map(|rank| rank.min(MAX_COUNT)),
                replica: replica.min(MAX_COUNT),
                pod: pod.map(|pod| pod.name.to_string()),
                node: pod.and_then(|pod| pod.node.as_deref()).map(str::to_owned),
                blamed,
                location: text::line(&location),
                stack: text::last_lines(&stack),
            }
        });
        let evidence = self.evidence.clone().bounded();
        FailureRecord {
            concern: self.concern.map(|concern| concern.to_string()),
            error: evidence.error.as_deref().map(text::line),
            signature: evidence.signature.map(|signature| signature.to_string()),
            step: evidence.step.filter(|step| *step <= Sample::MAX_STEP),
            node_at_fault: self.node_at_fault(),
            false_start: evidence.is_false_start.then_some(true),
            suspect,
            reason: self.reason.to_string(),
            rank: self.rank.map(|rank| rank.min(MAX_COUNT)),
            replica: self.replica.map(|replica| replica.min(MAX_COUNT)),
            exit_code: self.exit_code,
            message: text::last_lines(&self.message),
            ..FailureRecord::default()
        }
    }

    /// The same with the time, the remedy and the pod, if that is still known.
    pub fn record_at(
        &self,
        at: Seconds,
        remedy: Remedy,
        pod: Option<Replica>,
        pods: &[Replica],
    ) -> FailureRecord {
        let pod = pod.map(|replica| replica.pod);
        let sidecar = pod.and_then(|pod| match self.reason {
            Reason::Error | Reason::Signal | Reason::Hang => pod.sidecar_exit.as_deref().filter(|exit| {
                // The two times are from different clocks, in whole seconds.
                exit.time <= at + 1 && (exit.is_down || at <= exit.time + SIDECAR_SECONDS)
            }),
            Reason::StartTimeout => pod.failing_sidecar(),
            _ => None,
        });
        FailureRecord {
            time: time(at),
            sidecar: sidecar.map(|exit| exit.name.clone()),
            pod: pod.map(|pod| pod.name.to_string()),
            node: pod.and_then(|pod| pod.node.as_deref()).map(str::to_owned),
            remedy: remedy.name(),
            ..self.record(pods)
        }
    }

    /// A failure as an agent reported it.
    pub fn reported(failure: &Failure, policy: &Policy) -> Self {
        let Failure { cause, replica, rank, exit_code, concern, action, message, suspect, evidence, .. } =
            failure.clone();
        let reason = match concern {
            Some(concern) if cause == Cause::Concern => concern.to_string().parse().unwrap_or_default(),
            _ => cause.into(),
        };
        let (charge, evidence) =
            (policy.charge(cause, exit_code).after(action), *evidence.unwrap_or_default());
        Self {
            reason,
            charge,
            replica,
            rank,
            exit_code,
            message,
            suspect,
            concern,
            action,
            evidence,
            patience: SETTLE_SECONDS,
        }
    }
}

/// The cause, by the best evidence at hand: a verdict on the training, the cluster's doing, then a limit, then the first exit.
pub fn blame(gang: &[Replica], missing: Option<u32>, policy: &Policy) -> Blame {
    let deleted = gang.iter().find(|pod| pod.is_deleted()).map(|pod| pod.replica).or(missing);
    let deleted = deleted.map(|replica| Blame {
        replica: Some(replica),
        ..Blame::of_gang(Reason::Deleted, Charge::Free, String::new())
    });
    // No eviction takes back that the loss has diverged, or that the program cannot start.
    let ends_run = |it: &Blame| {
        it.concern.is_some() && matches!(it.action, Some(RuleAction::Fail | RuleAction::Suspend))
    };
    (reported(gang, policy).filter(ends_run))
        .or_else(|| gang.iter().find_map(|pod| disruption(pod)))
        .or(deleted)
        .or_else(|| gang.iter().filter(|pod| pod.has_ended()).find_map(|pod| wrong_architecture(pod)))
        .or_else(|| gang.iter().find_map(|pod| over_limit(pod, policy)))
        .or_else(|| reported(gang, policy))
        .or_else(|| first_exit(gang, policy))
        .unwrap_or_else(|| {
            Blame::of_gang(Reason::ReplicaLost, Charge::Charged, "a pod ended without a word".into())
        })
}

/// For a pod that its gang has given up, and whose status shows nothing wrong.
pub fn silence(pod: &Replica) -> Blame {
    disruption(pod).unwrap_or(Blame { patience: 0, ..Blame::of_silent(pod) })
}

fn disruption(pod: &Replica) -> Option<Blame> {
    let rejection = pod.rejection.as_deref();
    let (reason, charge, note) = match (rejection.map(|note| &*note.reason), pod.disruption.as_deref()) {
        (Some("Terminated" | "NodeShutdown"), _) => (Reason::NodeShutdown, Charge::Free, rejection?),
        (_, Some(note)) => match &*note.reason {
            "PreemptionByScheduler" => (Reason::Preempted, Charge::Free, note),
            "DeletionByTaintManager" | "DeletionByPodGC" => (Reason::NodeLost, Charge::Free, note),
            // The job may be what puts its node under pressure.
            "TerminationByKubelet" => (Reason::Evicted, Charge::Excused, note),
            _ => (Reason::Evicted, Charge::Free, note),
        },
        (Some(_), None) if pod.was_refused() => (Reason::Refused, Charge::Excused, rejection?),
        _ if pod.lost_time().is_some() => (Reason::NodeLost, Charge::Free, &Note::default()),
        _ if let Some(taint) = &pod.departure => {
            let message = format!("its node has the taint {taint}");
            return Some(Blame::of_pod(pod, Reason::NodeLeaving, Charge::Free, &message));
        }
        _ => return None,
    };
    Some(Blame::of_pod(pod, reason, charge, &note.message))
}

fn wrong_architecture(pod: &Replica) -> Option<Blame> {
    let (image, words) = image_platform::mismatch(pod)?;
    let (reason, charge, why) = match image {
        // The job starts by itself once the admin has mended that, or its pods land on other nodes.
        Image::Muster => {
            (Reason::WrongArchitecture, Charge::Free, "it is not built for this node's CPU architecture")
        }
        Image::Job => (
            Reason::Unrunnable,
            Charge::Fatal,
            "the image is not built for this node's CPU architecture, or a script lacks its #! line",
        ),
    };
    Some(Blame::of_pod(pod, reason, charge, &format!("{why}: {words}")))
}

fn over_limit(pod: &Replica, policy: &Policy) -> Option<Blame> {
    if let Some(eviction) = pod.rejection.as_ref().filter(|note| note.reason == "Evicted") {
        return Some(Blame::of_pod(pod, Reason::StorageExceeded, Charge::Charged, &eviction.message));
    }
    // The runtime says OOMKilled if any process of the container ever was. An agent that lived to report knows better.
    let exit = pod.exit().filter(|exit| exit.out_of_memory && exit.code != 0 && pod.ending().is_none())?;
    Some(Blame::of_exit(pod, Cause::OutOfMemory, exit.code, last_lines(pod), policy))
}

/// The failure that the agents ended on, corrected for what they could not know of a cut in the network.
fn reported(gang: &[Replica], policy: &Policy) -> Option<Blame> {
    // An agent that did not hear how the attempt ended knows only that it lost its leader.
    let endings = gang.iter().filter_map(|pod| pod.ending());
    let failure = endings.min_by_key(|failure| (failure.cause == Cause::Lost, failure.message.is_empty()))?;
    let blame = Blame::reported(failure, policy);
    let named = gang.iter().find(|pod| Some(pod.replica) == failure.replica);
    let last_report = gang.iter().find(|pod| pod.gang_ending().is_some()).and_then(|pod| pod.report.as_ref());
    let has_running_peer = gang.iter().any(|pod| !pod.has_ended() && Some(pod.replica) != failure.replica);
    let never_ran = last_report.is_some_and(|report| report.started_at.is_none());
    Some(match (failure.cause, named) {
        // An agent that has had no ranks waits for a leader for ever, so its staying says nothing of its node.
        (Cause::Lost, Some(pod)) if never_ran && pod.trainer == Trainer::Meeting => {
            Blame { charge: Charge::Excused, patience: NAMED_POD_SECONDS, ..blame }
        }
        // A cut-off agent stops by itself, so a pod that goes on showing as running has no kubelet to say so.
        (Cause::Lost, Some(pod)) if !pod.has_ended() => Blame::of_silent(pod),
        (Cause::Lost | Cause::Stopped, Some(pod)) => {
            // It was only cut off if it has lost another in turn, or if its lease lapsed for want of a peer.
            let own = pod.ending().filter(|own| own.cause == Cause::Lost);
            let was_cut_off = own.is_some_and(|own| own.replica != failure.replica || has_running_peer);
            Blame {
                charge: if was_cut_off { Charge::Excused } else { blame.charge },
                // An agent that left no ending was killed, and its exit code says how.
                exit_code: if pod.ending().is_none() { pod.exit().map(|exit| exit.code) } else { None },
                patience: if pod.finished { blame.patience } else { NAMED_POD_SECONDS },
                ..blame
            }
        }
        // The rank's last lines are left out of most pods' reports, and will come with that of its own pod.
        (_, Some(pod)) if failure.message.is_empty() && !pod.has_ended() => {
            Blame { patience: NAMED_POD_SECONDS, ..blame }
        }
        _ => blame,
    })
}

/// With no report, the earliest exit takes the blame. Within one second, a signal is likelier the cause than a code.
fn first_exit(gang: &[Replica], policy: &Policy) -> Option<Blame> {
    let failed = gang.iter().filter_map(|pod| Some((pod, pod.exit().filter(|exit| exit.code != 0)?)));
    // Linux has 64 signals. A higher code, such as the 255 of `exit(-1)`, is the program's own.
    let cause = |code| if (129..=192).contains(&code) { Cause::Signal } else { Cause::Exit };
    let (pod, exit) = failed.min_by_key(|(_, exit)| (exit.time, cause(exit.code) == Cause::Exit))?;
    // The code of an agent that was killed is not a rank's.
    let cause = if pod.report.is_some() && gang.len() > 1 { Cause::Lost } else { cause(exit.code) };
    Some(Blame::of_exit(pod, cause, exit.code, last_lines(pod), policy))
}

pub fn start_timeout(gang: &[Replica], holdup: Option<Holdup>, is_scheduled: bool, timeout: u32) -> Blame {
    if let Some(blame) = gang.iter().find_map(|pod| wrong_architecture(pod)) {
        return blame;
    }
    let (reason, charge) = match (is_scheduled, &holdup) {
        (true, Some(_)) => (Reason::StartTimeout, Charge::Charged),
        // Every pod is up, and the others have met before, so the network is at fault.
        (true, None) => (Reason::StartTimeout, Charge::Excused),
        (false, _) => (Reason::Unschedulable, Charge::Free),
    };
    let Holdup { replica, why } = holdup
        .unwrap_or(Holdup { replica: None, why: "a pod had yet to join the gang in its new place".into() });
    let sidecar = gang.iter().find(|pod| Some(pod.replica) == replica).and_then(|pod| pod.failing_sidecar());
    let lines = sidecar.map_or("", |exit| &exit.last_lines);
    Blame { replica, ..Blame::of_gang(reason, charge, format!("after {timeout} s, {why}\n{lines}")) }
}

/// What the pod's ranks wrote last, as its agent noted before it was killed or as the kubelet kept.
fn last_lines(pod: &Pod) -> &str {
    match &pod.report {
        Some(report) => &report.last_lines,
        None => pod.exit().map_or("", |exit| &exit.message),
    }
}
