//! Reads, out of a whole pod, the few fields that decisions need.

use k8s_openapi::api::core::v1::{ContainerState, ContainerStateTerminated, PodCondition};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::core::ObjectMeta;
use serde::Deserialize;

use super::lean_metadata;
use super::volumes::{Volume, required_objects};
use crate::api::{
    ATTEMPT_LABEL, INCARNATION_LABEL, JOB_LABEL, MAIN_CONTAINER, PLACE_ANNOTATION, REPLICA_LABEL, RUN_LABEL,
};
use crate::digest::digest;
use crate::lifecycle::{Exit, NEVER, Note, Pod, SidecarExit, Trainer, last_lines, seconds, sidecar_exited};
use crate::plan::Identity;
use crate::protocol::{MemberId, Report, Sample};
use crate::render::{
    AGENT_IMAGE_ANNOTATION, ATTEMPT_ID_LABEL, POLICY_ANNOTATION, Place, TEMPLATE_HASH_ANNOTATION,
};

/// The conditions by which the cluster says that it ended a pod. Kueue sets the second when it gives up on a node.
const DISRUPTIONS: [&str; 2] = ["DisruptionTarget", "TerminatedByKueue"];

#[derive(Clone, Debug, Deserialize, kube::Resource)]
#[resource(inherit = k8s_openapi::api::core::v1::Pod)]
pub struct StoredPod {
    #[serde(deserialize_with = "lean_metadata")]
    pub metadata: ObjectMeta,
    #[serde(default)]
    spec: Spec,
    #[serde(default)]
    status: Status,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    node_name: Option<Box<str>>,
    active_deadline_seconds: Option<i64>,
    readiness_gates: Vec<serde::de::IgnoredAny>,
    termination_grace_period_seconds: i64,
    volumes: Vec<Volume>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    phase: String,
    reason: String,
    message: String,
    #[serde(rename = "podIP")]
    pod_ip: String,
    conditions: Vec<PodCondition>,
    init_container_statuses: Vec<Container>,
    container_statuses: Vec<Container>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Container {
    name: String,
    #[serde(rename = "imageID")]
    image_id: String,
    started: Option<bool>,
    restart_count: u32,
    state: ContainerState,
    last_state: ContainerState,
}

impl AsRef<ObjectMeta> for StoredPod {
    fn as_ref(&self) -> &ObjectMeta {
        &self.metadata
    }
}

impl StoredPod {
    /// The TrainingJob that controls it.
    pub fn owner(&self) -> Option<&OwnerReference> {
        let mut owners = self.metadata.owner_references.iter().flatten();
        owners.find(|owner| owner.controller == Some(true) && owner.api_version.starts_with("muster.dev/"))
    }

    /// The name of its job.
    pub fn job(&self) -> Option<&str> {
        self.owner().map(|owner| &*owner.name).or(self.label(JOB_LABEL))
    }

    /// Its place, if it has the annotation that a pod gets when its name does not say that.
    pub fn annotated_place(&self) -> Option<Place> {
        serde_json::from_str(self.metadata.annotations.as_ref()?.get(PLACE_ANNOTATION)?).ok()
    }

    /// `None` for a pod that muster did not make.
    fn place(&self) -> Option<Place> {
        // A job's pod is still its own when a label has been removed.
        let number = |label| self.number(label).or(self.owner().and(Some(0)));
        self.annotated_place().or_else(|| {
            let incarnation = self.number(INCARNATION_LABEL).unwrap_or(0);
            let member = Some(MemberId { replica: number(REPLICA_LABEL)?, incarnation });
            Some(Place {
                run: number(RUN_LABEL)?,
                attempt: number(ATTEMPT_LABEL)?,
                member,
                ..Place::default()
            })
        })
    }

    /// Whether a job owns it, and its labels are not those that its name or its annotation gives.
    pub fn is_mislabelled(&self) -> bool {
        let (Some(owner), Some(place)) = (self.owner(), self.place()) else { return false };
        let identity =
            Identity { name: owner.name.clone(), namespace: None, uid: owner.uid.clone(), run: place.run };
        let name = place.member.map(|member| identity.pod(member, place.attempt));
        // The operator takes a replaced pod out of the gang's Services.
        let has_left = self.metadata.deletion_timestamp.is_some() && self.label(ATTEMPT_ID_LABEL).is_none();
        (self.annotated_place().is_none() && self.metadata.name != name)
            || place.labels(&identity).into_iter().any(|(key, value)| {
                self.label(key) != value.as_deref() && !(has_left && key == ATTEMPT_ID_LABEL)
            })
    }

    /// `None` for a pod that muster did not make.
    pub fn summary(&self) -> Option<Pod> {
        let Place { run, attempt, resize_count, member, spare } = self.place()?;
        let (metadata, status) = (&self.metadata, &self.status);
        let owner = metadata.owner_references.iter().flatten().find(|owner| owner.controller == Some(true));
        let trainer = status.container_statuses.iter().find(|container| container.name == MAIN_CONTAINER);
        let ended = trainer.and_then(Container::end);
        let report = ended.and_then(|end| Report::decode(end.message.as_deref()?));
        let mut others =
            status.container_statuses.iter().filter(|container| container.name != MAIN_CONTAINER);
        let note = |reason, message| Box::new(Note { reason, message });
        let finished = matches!(&*status.phase, "Succeeded" | "Failed");
        let annotation = |name| metadata.annotations.as_ref()?.get(name);
        let policy = annotation(POLICY_ANNOTATION);
        let disruption = DISRUPTIONS.into_iter().find_map(|kind| self.condition(kind, "True"));
        Some(Pod {
            name: metadata.name.as_deref()?.into(),
            uid: metadata.uid.as_deref()?.into(),
            job_uid: owner.map_or("", |owner| &owner.uid).into(),
            run,
            attempt,
            attempt_id: self.label(ATTEMPT_ID_LABEL).unwrap_or_default().into(),
            member,
            resize_count,
            spare,
            creation_time: seconds(&metadata.creation_timestamp).unwrap_or(0),
            node: self.spec.node_name.clone(),
            departure: None,
            scheduled_time: self
                .condition("PodScheduled", "True")
                .and_then(|since| seconds(&since.last_transition_time)),
            trainer: match ended {
                Some(end) => Trainer::Ended(exit(end, report.is_some())),
                None => self.unended(trainer),
            },
            sidecars: others.any(|container| container.state.terminated.is_none()),
            sidecar_exit: (self.sidecar_that_holds_up_start())
                .or_else(|| self.sidecar_exit(trainer?))
                .map(Box::new),
            // The kubelet makes a pod's sandbox only once it has mounted the volumes.
            unmounted: match self.condition("PodReadyToStartContainers", "False") {
                Some(_) if status.phase == "Pending" => required_objects(&self.spec.volumes),
                _ => None,
            },
            finished,
            has_deadline: self.spec.active_deadline_seconds == Some(1),
            deletion_time: seconds(&metadata.deletion_timestamp),
            gone: false,
            unreachable_time: self.unreachable().and_then(|ready| seconds(&ready.last_transition_time)),
            disruption: disruption.map(|target| {
                note(target.reason.clone().unwrap_or_default(), target.message.clone().unwrap_or_default())
            }),
            rejection: (finished && !status.reason.is_empty())
                .then(|| note(status.reason.clone(), status.message.clone())),
            sample: ended.and_then(|end| Sample::decode(end.message.as_deref()?)).map(Box::new),
            report: report.map(Box::new),
            answers: false,
            address: if policy.is_some() { status.pod_ip.parse().ok() } else { None },
            policy: policy.map(|policy| serde_json::from_str(policy).unwrap_or_default()),
            agent_image: annotation(AGENT_IMAGE_ANNOTATION).map(|image| image.as_str().into()),
            template_hash: annotation(TEMPLATE_HASH_ANNOTATION).map(|hash| hash.as_str().into()),
            image_id: trainer.filter(|trainer| !trainer.image_id.is_empty()).map(|trainer| {
                // What stands before the digest is the name that the node pulled it by, such as a mirror's.
                digest(trainer.image_id.rsplit('@').next().unwrap_or_default(), 12).into()
            }),
            grace_seconds: self.spec.termination_grace_period_seconds.try_into().unwrap_or(u32::MAX),
        })
    }

    fn unended(&self, trainer: Option<&Container>) -> Trainer {
        let status = &self.status;
        if let Some(running) = trainer.filter(|trainer| trainer.state.running.is_some()) {
            return if running.started == Some(true) { Trainer::Running } else { Trainer::Meeting };
        }
        let mut inits =
            status.init_container_statuses.iter().filter_map(|init| Some((&init.name, init.end()?)));
        if status.phase == "Failed"
            && let Some((name, end)) = inits.rfind(|(_, end)| end.exit_code != 0)
        {
            let mut exit = exit(end, false);
            exit.message = format!("{} (in init container {name})", exit.message.trim_end());
            exit.init_container = Some(name.clone());
            return Trainer::Ended(exit);
        }
        Trainer::Waiting(self.obstacle().map(String::into_boxed_str))
    }

    fn sidecar_exit(&self, trainer: &Container) -> Option<SidecarExit> {
        let (began, ended) = match (&trainer.state.running, trainer.end()) {
            (Some(running), _) => (seconds(&running.started_at)?, NEVER),
            (None, end) => (seconds(&end?.started_at)?, seconds(&end?.finished_at)?),
        };
        let containers = self.status.init_container_statuses.iter().chain(&self.status.container_statuses);
        let exits = containers.filter(|container| container.name != MAIN_CONTAINER).flat_map(|container| {
            let ends = [&container.state.terminated, &container.last_state.terminated].into_iter().flatten();
            ends.filter_map(|end| container.sidecar_exit(end))
        });
        // The kubelet itself ends the sidecars, once the trainer has ended.
        exits
            .filter(|exit| exit.code != 0 && (began..ended).contains(&exit.time))
            .max_by_key(|exit| exit.time)
    }

    /// The kubelet starts the trainer only after each native sidecar, and starts one that exits again and again.
    fn sidecar_that_holds_up_start(&self) -> Option<SidecarExit> {
        let inits = &self.status.init_container_statuses;
        let mut unstarted =
            inits.iter().filter(|init| self.status.phase == "Pending" && init.started != Some(true));
        unstarted.find_map(|init| {
            // No other kind of init container runs twice in these pods.
            let latest = if init.restart_count > 0 { init.state.terminated.as_ref() } else { None };
            init.sidecar_exit(latest.or(init.last_state.terminated.as_ref())?)
        })
    }

    /// What keeps it from starting, in the scheduler's or the kubelet's words.
    fn obstacle(&self) -> Option<String> {
        if let Some(PodCondition { message: Some(why), .. }) = self.condition("PodScheduled", "False") {
            return Some(unschedulable(why));
        }
        if let Some(exit) = self.sidecar_that_holds_up_start() {
            return Some(format!("its sidecar {} {}", exit.name, sidecar_exited(&exit)));
        }
        let containers = self.status.init_container_statuses.iter().chain(&self.status.container_statuses);
        let mut waits = containers.filter_map(|container| container.state.waiting.as_ref());
        waits.find_map(|waiting| match waiting.reason.as_deref()? {
            "PodInitializing" | "ContainerCreating" => None,
            reason => Some(format!("{reason}: {}", waiting.message.as_deref().unwrap_or_default())),
        })
    }

    /// When a node goes silent, its controller clears `Ready` on the pods and touches nothing else.
    fn unreachable(&self) -> Option<&PodCondition> {
        let by_node_controller =
            self.condition("ContainersReady", "True").is_some() && self.spec.readiness_gates.is_empty();
        if by_node_controller { self.condition("Ready", "False") } else { None }
    }

    fn label(&self, name: &str) -> Option<&str> {
        self.metadata.labels.as_ref()?.get(name).map(String::as_str)
    }

    fn number(&self, label: &str) -> Option<u32> {
        self.label(label)?.parse().ok()
    }

    fn condition(&self, kind: &str, status: &str) -> Option<&PodCondition> {
        self.status.conditions.iter().find(|condition| condition.type_ == kind && condition.status == status)
    }
}

/// The scheduler's reason, less its account of why it cannot preempt, which doubles the length.
fn unschedulable(message: &str) -> String {
    let (why, preemption) = message.split_once(" preemption: ").unwrap_or((message, ""));
    let why = why.trim_end_matches(" no new claims to deallocate,");
    // A reason of single nodes begins with their number. Any other, such as Coscheduling's lack of room for the whole
    // group, was found before a node was looked at, and says nothing of the nodes.
    let is_of_nodes = why
        .split_once(" nodes are available: ")
        .is_some_and(|(_, reasons)| reasons.starts_with(|first: char| first.is_ascii_digit()));
    // It says this of a node that would not take the pod even with all others gone. It never preempts for a claim.
    match preemption.strip_prefix("0/").and_then(|rest| rest.split_once(" nodes are available: ")) {
        Some((all, nodes))
            if nodes.starts_with(&format!("{all} Preemption is not helpful"))
                && is_of_nodes
                && !why.to_lowercase().contains("claim") =>
        {
            format!("{why} It would fit none of the present nodes even if they were empty")
        }
        _ => why.into(),
    }
}

impl Container {
    fn sidecar_exit(&self, end: &ContainerStateTerminated) -> Option<SidecarExit> {
        Some(SidecarExit {
            name: self.name.clone(),
            code: end.exit_code,
            time: seconds(&end.finished_at)?,
            is_down: self.state.running.is_none(),
            last_lines: last_lines(end.message.as_deref().unwrap_or_default()),
        })
    }

    /// Once the kubelet has removed a container it reports only that it cannot find it, with the real exit in `lastState`.
    fn end(&self) -> Option<&ContainerStateTerminated> {
        let end = self.state.terminated.as_ref()?;
        match (end.reason.as_deref(), &self.last_state.terminated) {
            (Some("ContainerStatusUnknown"), Some(last)) => Some(last),
            _ => Some(end),
        }
    }
}

fn exit(end: &ContainerStateTerminated, has_report: bool) -> Box<Exit> {
    Box::new(Exit {
        code: end.exit_code,
        out_of_memory: end.reason.as_deref() == Some("OOMKilled"),
        time: seconds(&end.finished_at).unwrap_or(NEVER),
        message: if has_report { String::new() } else { end.message.clone().unwrap_or_default() },
        init_container: None,
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn summary(status: Value) -> Pod {
        let labels = json!({JOB_LABEL: "a", RUN_LABEL: "1", ATTEMPT_LABEL: "1", REPLICA_LABEL: "0"});
        let pod = json!({"metadata": {"name": "a-0", "uid": "u", "labels": labels}, "status": status});
        serde_json::from_value::<StoredPod>(pod).unwrap().summary().unwrap()
    }

    #[test]
    fn only_a_real_obstacle_is_a_reason_to_wait() {
        let waiting = |reason| json!({"containerStatuses": [{"name": "trainer", "state": {"waiting": {"reason": reason, "message": "m"}}}]});
        assert_eq!(summary(waiting("PodInitializing")).trainer, Trainer::Waiting(None));
        assert_eq!(
            summary(waiting("ErrImagePull")).trainer,
            Trainer::Waiting(Some("ErrImagePull: m".into()))
        );
    }

    #[test]
    fn a_failed_init_container_ends_the_trainer() {
        let init = json!({"name": "fetch", "state": {"terminated": {"exitCode": 3, "message": "no data\n"}}});
        let pod = summary(json!({"phase": "Failed", "initContainerStatuses": [init]}));
        let exit = pod.exit().unwrap();
        assert_eq!((exit.code, &*exit.message), (3, "no data (in init container fetch)"));
    }

    #[test]
    fn only_a_sidecar_that_failed_while_the_trainer_ran_counts() {
        let ended = |code, second| {
            let finished = format!("1970-01-01T00:00:{second}Z");
            json!({"terminated": {"exitCode": code, "startedAt": "1970-01-01T00:00:10Z", "finishedAt": finished}})
        };
        for (code, second, expected) in [(3, 20, Some(3)), (0, 20, None), (143, 30, None)] {
            let pod = summary(json!({
                "initContainerStatuses": [{"name": "cache", "state": ended(code, second)}],
                "containerStatuses": [{"name": "trainer", "state": ended(1, 30)}],
            }));
            assert_eq!(pod.sidecar_exit.map(|exit| exit.code), expected);
        }
    }

    #[test]
    fn a_sidecar_that_exits_at_every_start_is_named_in_each_of_its_states() {
        let ended = json!({"terminated": {"exitCode": 1, "message": "mounting\nno bucket\n", "finishedAt": "1970-01-01T00:00:10Z"}});
        let pod = |state: &Value, started| {
            // The kubelet forgets the earlier exit once it has removed that container.
            let last = if *state == ended { json!({}) } else { ended.clone() };
            summary(json!({
                "phase": "Pending",
                "initContainerStatuses": [{"name": "cache", "started": started, "restartCount": 1, "state": state, "lastState": last}],
                "containerStatuses": [{"name": "trainer", "state": {"waiting": {"reason": "PodInitializing"}}}],
            }))
        };
        let running = json!({"running": {}});
        for state in [&ended, &json!({"waiting": {"reason": "CrashLoopBackOff"}}), &running] {
            let pod = pod(state, false);
            let why = "its sidecar cache has exited with code 1: no bucket";
            assert_eq!(pod.trainer, Trainer::Waiting(Some(why.into())));
            assert_eq!(pod.failing_sidecar().unwrap().last_lines, "mounting\nno bucket");
        }
        assert_eq!(pod(&running, true).trainer, Trainer::Waiting(None), "it has recovered");
    }

    #[test]
    fn a_long_policy_is_read_whole() {
        let policy = json!({"fatalExitCodes": vec![100; 5000], "lostTimeoutSeconds": 600});
        let labels = json!({JOB_LABEL: "a", RUN_LABEL: "1", ATTEMPT_LABEL: "1", REPLICA_LABEL: "0"});
        let annotations = json!({POLICY_ANNOTATION: policy.to_string()});
        let pod =
            json!({"metadata": {"name": "a-0", "uid": "u", "labels": labels, "annotations": annotations}});
        let policy = serde_json::from_value::<StoredPod>(pod).unwrap().summary().unwrap().policy.unwrap();
        assert_eq!((policy.fatal_exit_codes.len(), policy.lost_seconds()), (5000, 600));
    }

    #[test]
    fn a_silent_node_is_told_from_an_unready_container() {
        let conditions = |containers| {
            let ready =
                json!({"type": "Ready", "status": "False", "lastTransitionTime": "1970-01-01T00:00:09Z"});
            json!({"conditions": [ready, {"type": "ContainersReady", "status": containers}]})
        };
        assert_eq!(summary(conditions("True")).unreachable_time, Some(9));
        assert_eq!(summary(conditions("False")).unreachable_time, None);
    }

    #[test]
    fn only_a_pod_that_no_empty_node_would_take_is_said_never_to_fit() {
        let hopeless = "2 Preemption is not helpful for scheduling.";
        for (why, preemption, never_fits) in [
            ("2 Insufficient cpu. no new claims to deallocate,", hopeless, true),
            (
                "2 Insufficient cpu.",
                "1 No preemption victims found for incoming pod, 1 Preemption is not helpful.",
                false,
            ),
            ("2 Insufficient cpu.", "1 Preemption is not helpful for scheduling, 1 Insufficient cpu.", false),
            ("resource gap: map[cpu:4 nvidia.com/gpu:8].", hopeless, false),
            ("pre-filter pod a-0 cannot find enough sibling pods, current pods number: 1.", hopeless, false),
            ("podGroup n/a failed recently.", hopeless, false),
            ("2 cannot allocate all claims. still not schedulable,", hopeless, false),
        ] {
            let message =
                format!("0/2 nodes are available: {why} preemption: 0/2 nodes are available: {preemption}");
            assert_eq!(unschedulable(&message).contains("even if they were empty"), never_fits, "{message}");
        }
    }
}
