//! What happens on failure, on an edit, and at the scheduler.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::FailureRule;
use super::choice::choice;

/// When to restart and when to give up.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct FailurePolicy {
    /// Restarts that the job's own failures may use. Preemption, eviction, deletion and node loss are free.
    /// Default: 3.
    #[schemars(range(min = 0, max = 2_000_000_000))]
    pub max_restarts: Option<u32>,
    /// Exit codes that fail the job at once, if the first failure has one.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 255), inner(range(min = 1, max = 255)))]
    pub fatal_exit_codes: Vec<i32>,
    /// Exit codes that restart the job without charge, if the first failure has one.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 255), inner(range(min = 1, max = 255)))]
    pub free_exit_codes: Vec<i32>,
    /// InPlace restarts the processes inside the running pods, and replaces a lost pod alone; Recreate always
    /// makes all new pods. Default: InPlace with the agent.
    pub restart_strategy: Option<RestartStrategy>,
    /// Whether each rank whose command is Python has a standby: its next process, with the libraries already
    /// imported. Default: true.
    pub warm_restart: Option<bool>,
    /// The time allowed from an attempt's first scheduled pod until its last, and from then until all ranks
    /// have started. Only the second is charged. Default: 1800.
    #[schemars(range(min = 1, max = 2_000_000_000))]
    pub start_timeout_seconds: Option<u32>,
    /// No output from any rank for this long is a failure. Default: no limit.
    #[schemars(range(min = 1, max = 2_000_000_000))]
    pub hang_timeout_seconds: Option<u32>,
    /// Once a step has been seen since the ranks last started, no new one for this long is a failure, whatever
    /// else is printed. Default: no limit.
    #[schemars(range(min = 1, max = 2_000_000_000))]
    pub step_timeout_seconds: Option<u32>,
    /// After this much silence a replica kills its own ranks, and the gang gives it up. Default: 30.
    #[schemars(range(min = 10, max = 600))]
    pub lost_timeout_seconds: Option<u32>,
    /// Running this long with no charged failure gives back all of `maxRestarts`. Default: never.
    #[schemars(range(min = 1, max = 2_000_000_000))]
    pub reset_after_seconds: Option<u32>,
    /// Extra pods that hold a node and its devices, ready to take a lost replica's place. Default: 0.
    #[schemars(range(min = 0, max = 1000))]
    pub spares: Option<u32>,
    /// What to do about a concern, or about a failure with some text, instead of the default. The first that
    /// fits wins.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32))]
    pub rules: Vec<FailureRule>,
}

/// Gang scheduling.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Scheduling {
    /// None, Volcano, Coscheduling or KAI. Default: the operator's setting.
    pub gang: Option<GangScheduler>,
    /// Volcano and KAI: the queue to join.
    #[schemars(length(min = 1, max = 253))]
    pub queue: Option<String>,
}

choice! {
    /// What a restart replaces.
    RestartStrategy {
        /// The processes, and any pod that is lost.
        InPlace,
        /// All the pods.
        Recreate,
    }
}

choice! {
    /// Whose exit ends a job well.
    SuccessPolicy {
        /// That of every rank.
        AllRanks,
        /// That of rank 0.
        RankZero,
    }
}

choice! {
    /// Whether what runs may be edited once it has started.
    UpdatePolicy {
        /// Only if the job has failed.
        Reject,
        /// Always.
        Rerun,
    }
}

choice! {
    /// A scheduler that places all of a job's pods or none.
    GangScheduler {
        /// The default scheduler, pod by pod.
        None,
        /// Volcano.
        Volcano,
        /// The plugin of kubernetes-sigs/scheduler-plugins.
        Coscheduling,
        /// KAI Scheduler.
        KAI,
    }
}
