//! What the operator and the agent say to each other: [`Orders`] one way, a [`Report`] the other.
//!
//! A running pod outlives the operator that made it, so a report may only ever gain fields.

mod concern;
mod evidence;
mod expand;
mod frameworks;
mod keys;
mod layout;
mod metrics;
mod orders;
mod policy;
mod replacement;
mod report;
mod resolve;
mod restart_wait;
mod restarting;
mod stacks;
mod suspect;
mod training;

pub use concern::{ConcernType, FailureRule, Finding, RuleAction};
pub use evidence::{Evidence, Signature, is_same_error, names_exception, without_rank};
pub use expand::{escape, references};
pub use frameworks::{Landmark, TIMEOUT_NOTICES};
pub use keys::Keys;
pub use layout::Layout;
pub use metrics::{Metrics, Pattern, Track, compile_pattern};
pub use orders::{
    Assignment, Checkpoints, Code, Environment, File, Launch, Logs, Orders, Ranks, Rendezvous, Setup, Share,
    StartMode, Text, Variable, Work,
};
pub use policy::{Cause, Charge, Counters, Policy};
pub use replacement::{MemberId, Replacements};
pub use report::{Answer, Failure, Outcome, Report};
pub use resolve::{Command, Facts, ResolveError};
pub use restart_wait::{Awaited, RestartWait};
pub use restarting::{CHECKPOINT_VARIABLE, CatchUp, Checkpoint, Warmth};
pub use stacks::{Doing, Frame, Group, ProcessState, RankState, Stack, Stacks, ranges};
pub use suspect::{Suspect, Symptom};
pub use training::{
    Point, Reach, Sample, Series, Source, Update, has_diverged, is_loss, is_name, loss, loss_rank,
    normal_name, number, shortened,
};

/// The variable that holds the [`Orders`], as JSON. They are the same in all pods that were made together.
pub const ORDERS_VARIABLE: &str = "MUSTER_ORDERS";
/// The variable that holds the pod's replica index.
pub const REPLICA_VARIABLE: &str = "MUSTER_REPLICA";
/// The variable that a spare has instead. It holds the spare's number.
pub const SPARE_VARIABLE: &str = "MUSTER_SPARE";
/// The variable that holds the address at which peers reach this replica.
pub const ADDRESS_VARIABLE: &str = "MUSTER_ADDRESS";
/// The variable that puts each path of this module under a folder. It is set only outside a pod,
/// where the replicas' folders stand side by side, each named by its index.
pub const ROOT_VARIABLE: &str = "MUSTER_ROOT";

/// The agent's own writable folder.
pub const HOME: &str = "/muster";
/// Where the init container puts the agent.
pub const AGENT: &str = "/muster/muster-agent";
/// With this argument, the agent of replica 0 prints the gang's [`Stacks`] as JSON.
pub const STACKS_COMMAND: &str = "stacks";
/// With this argument, a rank and a command, the agent runs that command as the rank would.
pub const EXEC_COMMAND: &str = "exec";
/// The read-only folder of the parts of the job's [`Code`], each named by its index.
pub const CODE_PARTS: &str = "/muster/code-parts";
/// Where the agent unpacks them.
pub const CODE: &str = "/muster/code";
/// The agent as a remote shell: `muster-rsh [OPTIONS] HOST WORDS...`.
pub const REMOTE_SHELL: &str = "/muster/bin/muster-rsh";
/// The agent as the program that a driver starts for each of its [`Ranks`].
pub const RANK_WRAPPER: &str = "/muster/bin/muster-rank";
/// The read-only folder of files that the kubelet gives the agent.
pub const GIVEN: &str = "/muster/given";
/// The job's certificate, in [`GIVEN`].
pub const CERTIFICATE_FILE: &str = "tls.crt";
/// The job's private key, in [`GIVEN`].
pub const KEY_FILE: &str = "tls.key";
/// A [`Policy`] as JSON, in [`GIVEN`]. It follows edits to the job, and replaces the one in the orders.
pub const POLICY_FILE: &str = "policy";
/// The pod's latest [`Assignment`] as JSON, in [`GIVEN`]. It is empty until there is one.
pub const ASSIGNMENT_FILE: &str = "assignment";
/// What a replica tells its peers, in [`GIVEN`]. See [`Share`].
pub const SHARE_FILE: &str = "share";
/// The file to which ranks may append their metrics, as JSON objects.
pub const METRICS_FILE: &str = "/muster/metrics.jsonl";
/// The container's termination message, where the agent keeps its [`Report`].
pub const REPORT_FILE: &str = "/dev/termination-log";

/// Where agents in pods meet, over mutual TLS.
pub const COORDINATION_PORT: u16 = 29390;
/// Where agents in pods answer HTTP.
pub const STATUS_PORT: u16 = 29391;
/// Answers 200 once this attempt's ranks have started, or in a spare once it is set up.
pub const STARTED_PATH: &str = "/started";
/// Answers with an [`Answer`], as JSON.
pub const STATUS_PATH: &str = "/status";
/// A PUT to this, followed by replica 0's IP address, gives an agent one more route to its leader.
pub const LEADER_PATH: &str = "/leader/";
/// A PUT to this tells an agent that a replacement pod is on its way, so that it goes on waiting.
pub const WAIT_PATH: &str = "/wait";
/// The header in which each answer gives its attempt id.
pub const ATTEMPT_HEADER: &str = "muster-gang";

/// Whether a field can be left out of the JSON.
fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
