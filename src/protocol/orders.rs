//! Everything an agent needs to know, as data whose size does not depend on the gang's.

use std::collections::BTreeMap;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::{Counters, Metrics, Policy, Reach, Replacements, is_default};

pub type Environment = BTreeMap<String, String>;

/// One attempt's instructions.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Orders {
    #[serde(rename = "gang")]
    pub rendezvous: Rendezvous,
    pub policy: Policy,
    /// The run's counters before this attempt. For a replacement: as the attempt's agents last reported them.
    pub counters: Counters,
    pub work: Work,
    /// Whether the operator can replace one pod alone, so that the others may wait for that.
    #[serde(default, skip_serializing_if = "is_default")]
    pub replaceable: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub replacements: Replacements,
    #[serde(default, skip_serializing_if = "is_default")]
    pub metrics: Metrics,
    #[serde(default, skip_serializing_if = "is_default")]
    pub logs: Logs,
    /// The steps that the run had covered when the pod got its place.
    #[serde(default, skip_serializing_if = "is_default")]
    pub reach: Option<Reach>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub checkpoints: Checkpoints,
    /// The [false starts](super::Evidence::is_false_start) since the run's last step.
    #[serde(default, skip_serializing_if = "is_default")]
    pub false_starts: u32,
}

impl Orders {
    /// Only agents with the same id meet, so that gangs of two attempts or of two sizes never mix.
    pub fn gang_id(&self) -> String {
        match self.replacements.resize_count {
            0 => self.rendezvous.attempt_id.clone(),
            resize_count => format!("{}/{resize_count}", self.rendezvous.attempt_id),
        }
    }
}

/// A new place in the gang for a pod that exists. It comes in an annotation, so only who may edit the pod can give one.
#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Assignment {
    pub replica: u32,
    pub orders: Orders,
    /// What a pod made for that place would have in its spec.
    pub env: Environment,
    /// Replica 0's own address, since its Service takes a while to follow.
    pub leader: Option<IpAddr>,
}

/// The job's `checkpoints`.
#[serde_with::apply(_ => #[serde(skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Checkpoints {
    /// Whether `auto` is off.
    pub manual: bool,
    pub pattern: Option<Text>,
    pub resume_args: Vec<Text>,
}

/// What becomes of the ranks' output.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Logs {
    /// This run's folder, in which each start gets one for copies of its output.
    pub folder: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub omit_rank_prefix: bool,
    /// Whether to give a progress bar's state as a line now and then. A container's log shows only whole lines.
    pub bars_as_lines: bool,
}

/// Who the agents are and where they meet.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Rendezvous {
    /// Unique to the attempt. Agents refuse a peer that has another id.
    #[serde(rename = "id")]
    pub attempt_id: String,
    pub replicas: u32,
    /// Addresses or names of replica 0, the surest first.
    pub leader: Vec<String>,
    pub port: u16,
    pub status_port: u16,
    /// The bearer token without which the status port leaves out the ranks' output.
    pub status_token: String,
}

/// What to run, in terms that name no framework.
#[serde_with::apply(_ => #[serde(skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Work {
    #[serde_with(skip_apply)]
    pub start: StartMode,
    /// Ranks per replica. See [`Layout`](super::Layout).
    #[serde_with(skip_apply)]
    pub slots: u32,
    #[serde_with(skip_apply)]
    pub launch: Launch,
    /// With [`StartMode::Leader`]: the ranks that the driver starts through the rank wrapper.
    pub ranks: Option<Ranks>,
    /// A command that runs in every replica, with `launch`'s variables, and is stopped last. Any exit is a failure.
    pub daemon: Vec<Text>,
    /// Made in every replica before each start.
    pub folders: Vec<Text>,
    /// Written in every replica, as regular files, before each start.
    pub files: Vec<File>,
    /// Files to delete and folders to empty before a restart in place. Outside a pod they are under the root.
    pub leftovers: Vec<String>,
    /// How the paths of the devices' files begin. A restart waits until no process has one open.
    pub devices: Vec<String>,
    /// Whether other programs may use the devices too, so that a restart does not wait for them.
    pub shares_devices: bool,
    /// Whether a restart waits for the ports of the pod's other containers, which the kubelet restarts.
    pub awaits_sidecars: bool,
    /// Whether the job has succeeded once rank 0 has exited 0, whatever the other ranks are doing.
    pub ends_with_rank_zero: bool,
    /// Whether the libraries may take the devices as they are imported, so that there can be no standby.
    pub needs_cold_start: bool,
    /// The container's request for memory, in bytes. With no limit, the standbys must fit in this.
    pub memory_request: Option<u64>,
    /// Whether the only rank gets the agent's standard input, which is a terminal.
    pub interactive: bool,
    /// A file in which a failing process may explain itself better than its last lines do.
    pub failure_file: Option<Text>,
    pub share: Option<Share>,
    pub code: Option<Code>,
    pub setup: Option<Setup>,
}

/// An archive to unpack, once, before anything runs.
#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Code {
    pub sha256: String,
    pub parts: usize,
    /// The folder of the archive in which all commands start, unless they start in the container's own.
    pub working_dir: Option<String>,
}

/// A command to run once, before the replica joins its gang.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Setup {
    pub launch: Launch,
    /// The container's variables that it does not get. They would make an installer's own program join the gang.
    pub hidden: Vec<String>,
}

/// Where, and how many times, the command starts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum StartMode {
    /// Once for each slot of each replica.
    #[default]
    EachSlot,
    /// Once in each replica.
    EachReplica,
    /// Once, in replica 0. Unless there is a daemon, it has a remote shell to every replica.
    Leader,
}

/// A command and the variables to set for it, in order.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Launch {
    pub command: Vec<Text>,
    pub env: Vec<Variable>,
}

/// Ranks that a driver such as `mpirun` places.
#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Ranks {
    pub total: u32,
    /// Variables in which the driver may give the rank. The first that is set counts.
    pub rank_from: Vec<String>,
    /// The same for the rank within its replica.
    pub local_rank_from: Vec<String>,
    /// What a rank writes when it asks the driver to kill every rank, itself included.
    pub abort_notice: Option<String>,
    pub launch: Launch,
}

/// An environment variable.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Variable {
    pub name: String,
    pub value: Text,
    /// Gives way to a value that the process would inherit, such as the image's.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub fallback: bool,
    /// Is left out if the process would inherit this other variable, with which it clashes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unless: Option<String>,
}

/// A file to write.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct File {
    pub path: Text,
    pub content: Text,
}

/// A JSON document that each replica waits for in its share file and hands to all the others.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Share {
    /// The pod annotation that the kubelet copies into the file.
    pub annotation: String,
    /// How long the file may stay empty.
    pub wait_seconds: u32,
}

/// Text, with how it is expanded. What users write is never a template.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Text {
    /// A user's text, in which `$(NAME)` expands as in a container.
    Expand(String),
    /// A Jinja template over the [`Facts`](super::Facts).
    Template(String),
    #[serde(untagged)]
    Literal(String),
    #[serde(untagged)]
    Joined(Vec<Text>),
}

impl Text {
    pub fn literal(value: impl ToString) -> Self {
        Self::Literal(value.to_string())
    }

    pub fn template(source: impl Into<String>) -> Self {
        Self::Template(source.into())
    }

    /// One of muster's own absolute paths, which move under the root outside a pod.
    pub fn path(absolute: &str) -> Self {
        Self::Template(format!("{{{{root}}}}{absolute}"))
    }

    /// A word that a user wrote.
    pub fn user(word: &str) -> Self {
        if word.contains('$') { Self::Expand(word.to_owned()) } else { Self::literal(word) }
    }
}

impl Variable {
    pub fn new(name: impl Into<String>, value: Text) -> Self {
        Self { name: name.into(), value, fallback: false, unless: None }
    }
}
