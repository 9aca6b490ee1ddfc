//! The sizes at which a job may run, its spares, and what rules either out.

use std::sync::LazyLock;

use regex::Regex;
use serde_json::json;

use super::policy::START_TIMEOUT_SECONDS;
use super::{Findings, Plan, agent, scheduling, sidecars};
use crate::api::{AcceleratorType, LauncherType, REPLICA_LABEL, RestartStrategy, TrainingJobSpec};
use crate::json::items;
use crate::protocol::references;

/// A limit is needed because `muster validate` plans every size.
const MAX_SIZES: usize = 1000;
/// The variables of a sidecar that would go stale when its pod changed its place.
pub const PLACE_VARIABLES: [&str; 3] = ["NODE_RANK", "MASTER_ADDR", "MUSTER_REPLICAS"];

/// The variables that do not depend on a place, so that a spare has them too.
pub const JOB_VARIABLES: [&str; 3] = ["MUSTER_JOB", "MUSTER_RUN", "MUSTER_RUN_ID"];

/// How many pods a job wants, and with how few it can run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Elastic {
    /// In ascending order, and never empty. The last is the one wanted.
    pub sizes: Vec<u32>,
    pub spares: u32,
    pub shrink_after_seconds: u32,
    pub grow_after_seconds: u32,
    /// Whether the spec has `elastic`, so that even a gang of one must be able to meet others.
    pub is_given: bool,
}

impl Elastic {
    pub fn least(&self) -> u32 {
        self.sizes.first().copied().unwrap_or(1)
    }

    pub fn wanted(&self) -> u32 {
        self.sizes.last().copied().unwrap_or(1)
    }

    /// The wanted replicas and the spares together.
    pub fn pods(&self) -> u32 {
        self.wanted().saturating_add(self.spares)
    }
}

/// The size that the spec asks for, if it names one.
pub fn wanted(spec: &TrainingJobSpec) -> Option<u32> {
    spec.elastic.as_ref().and_then(|given| given.max_replicas).or(spec.replicas)
}

/// `replicas` is the wanted size, with its default.
pub fn plan(spec: &TrainingJobSpec, replicas: u32, findings: &mut Findings) -> Elastic {
    let given = spec.elastic.clone().unwrap_or_default();
    let least = given.min_replicas.unwrap_or(replicas).max(1);
    if least > replicas {
        let message = format!("is more than the {replicas} replicas wanted: lower it, or raise maxReplicas");
        findings.refuse("spec.elastic.minReplicas", message);
    }
    if !given.sizes.is_empty() && !given.sizes.contains(&replicas) {
        findings.refuse("spec.elastic.sizes", format!("lacks the {replicas} replicas wanted: add that size"));
    } else if given.min_replicas.is_none() && given.sizes.iter().any(|size| *size < replicas) {
        findings.warn("spec.elastic.sizes", "the smaller ones are never used: set minReplicas");
    }
    let smaller = (least..replicas).filter(|size| given.sizes.is_empty() || given.sizes.contains(size));
    let mut sizes = Vec::from_iter(smaller.chain([replicas]));
    if sizes.len() > MAX_SIZES {
        findings.refuse("spec.elastic", format!("allows more than {MAX_SIZES} sizes: list some in `sizes`"));
        sizes = vec![replicas];
    }
    Elastic {
        sizes,
        spares: spec.failure_policy.as_ref().and_then(|policy| policy.spares).unwrap_or(0),
        shrink_after_seconds: given.shrink_after_seconds.unwrap_or(30),
        grow_after_seconds: given.grow_after_seconds.unwrap_or(300),
        is_given: spec.elastic.is_some(),
    }
}

/// Refuses what would go wrong if a pod changed its place, or the gang its size.
pub fn check(spec: &TrainingJobSpec, plan: &Plan, findings: &mut Findings) {
    let elastic = &plan.elastic;
    scheduling::check_slices(plan, findings);
    if elastic.is_given {
        let is_tpu = plan.devices.family == AcceleratorType::TPU;
        check_places("spec.elastic", is_tpu, spec, plan, findings);
        check_resizing(spec, plan, findings);
    }
    if elastic.spares == 0 {
        return;
    }
    let field = "spec.failurePolicy.spares";
    // A spare can stand in for a TPU of one host, but not for one host of a slice.
    check_places(field, plan.devices.slice_size.is_some(), spec, plan, findings);
    if spec.failure_policy.as_ref().and_then(|policy| policy.restart_strategy)
        == Some(RestartStrategy::Recreate)
    {
        findings
            .refuse(field, "Recreate makes all new pods, and so never uses a spare: remove one of the two");
    } else if elastic.wanted() == 1 {
        findings.warn(field, "is ignored, since a spare can only join a replica that is left: remove it");
    }
}

/// Refuses what would go wrong when the setting at `field` gives a running pod another place.
fn check_places(
    field: &str,
    is_fixed_by_tpu: bool,
    spec: &TrainingJobSpec,
    plan: &Plan,
    findings: &mut Findings,
) {
    agent::require(field, spec, findings);
    if is_fixed_by_tpu {
        findings.refuse(field, "a TPU's topology fixes its hosts, which come and go together: remove it");
    }
    if !spec.volume_claim_templates.is_empty() {
        let why = "a pod that changes its place would keep another replica's claim";
        findings
            .refuse("spec.volumeClaimTemplates", format!("{why}: use a shared volume, or remove {field}"));
    }
    let fixed = |what: &str| {
        format!("{what}, which cannot follow a pod that changes its place: remove it, or {field}")
    };
    for (index, mount) in spec.volume_mounts.iter().enumerate() {
        let names = references(mount.sub_path_expr.as_deref().unwrap_or_default());
        let is_of_place = |name: &&str| {
            !JOB_VARIABLES.contains(name) && plan.container.wiring.iter().any(|set| set.name == *name)
        };
        if let Some(name) = names.into_iter().find(is_of_place) {
            findings
                .refuse(format!("spec.volumeMounts[{index}].subPathExpr"), fixed(&format!("names {name}")));
        }
    }
    for (index, variable) in spec.env.iter().enumerate() {
        if json!(variable.value_from).to_string().contains(REPLICA_LABEL) {
            findings.refuse(format!("spec.env[{index}].valueFrom"), fixed("copies the replica's label"));
        }
    }
    for (path, container) in sidecars::given(spec) {
        let text = json!(["command", "args", "env", "volumeMounts"].map(|list| &container[list])).to_string();
        let is_own = |name: &str| items(&container["env"]).any(|variable| variable["name"] == name);
        // JSON writes these with a letter, which would join the next word.
        let text = text.replace("\\n", " ").replace("\\t", " ");
        let mut words = text.split(|letter: char| !letter.is_alphanumeric() && letter != '_');
        let variable = words.find(|word| PLACE_VARIABLES.contains(word) && !is_own(word));
        if let Some(name) = variable.or(text.contains(REPLICA_LABEL).then_some(REPLICA_LABEL)) {
            let why = format!("names {name}, which cannot follow a pod that changes its place");
            findings.refuse(
                path,
                format!(
                    "{why}: read the label muster.dev/replica from a downwardAPI volume, or remove {field}"
                ),
            );
        }
    }
}

fn check_resizing(spec: &TrainingJobSpec, plan: &Plan, findings: &mut Findings) {
    if plan.launcher == LauncherType::Poprun {
        findings.refuse("spec.elastic", "Poprun compiles its program for a fixed number of IPUs: remove it");
    }
    if spec.launcher.as_ref().is_some_and(|launcher| launcher.processes.is_some()) {
        findings.refuse("spec.launcher.processes", "fixes the number of ranks: remove it, or spec.elastic");
    }
    let start_timeout = spec.failure_policy.as_ref().and_then(|policy| policy.start_timeout_seconds);
    if plan.elastic.sizes.len() > 1
        && plan.elastic.shrink_after_seconds >= start_timeout.unwrap_or(START_TIMEOUT_SECONDS)
    {
        let message =
            "startTimeoutSeconds makes all new pods before the job can shrink: lower this, or raise that";
        findings.warn("spec.elastic.shrinkAfterSeconds", message);
    }
    if plan.elastic.sizes != [spec.replicas.unwrap_or(1)] {
        check_fixed_counts(spec, findings);
    }
}

/// Refuses a count of nodes or of ranks that is written as a number.
fn check_fixed_counts(spec: &TrainingJobSpec, findings: &mut Findings) {
    static FIXED: LazyLock<Result<Regex, regex::Error>> = LazyLock::new(|| {
        let (nodes, ranks) = ("--nnodes|--num[-_]machines|--num[-_]nodes", "-np|--np|-n");
        Regex::new(&format!(
            r#"(?:({nodes})|\b(?:mpirun|mpiexec|horovodrun)(?: -\S+(?: [^- ]\S*)?)* ({ranks}))[= ]+["']?[0-9]"#
        ))
    });
    let line = [&spec.command[..], &spec.args].concat().join(" ");
    let found = FIXED.as_ref().ok().and_then(|fixed| fixed.captures(&line));
    for (group, variable) in [(1, "MUSTER_REPLICAS"), (2, "MUSTER_PROCESSES")] {
        if let Some(option) = found.as_ref().and_then(|found| Some(found.get(group)?.as_str())) {
            findings.refuse(
                "spec.command",
                format!("has a fixed {option}, but the size can change: give it $({variable})"),
            );
        }
    }
    for (index, variable) in spec.env.iter().enumerate() {
        let is_number = variable
            .value
            .as_ref()
            .is_some_and(|value| value.starts_with(|first: char| first.is_ascii_digit()));
        if is_number && ["PET_NNODES", "NNODES", "PL_TRAINER_NUM_NODES"].contains(&&*variable.name) {
            findings.refuse(
                format!("spec.env[{index}]"),
                "is fixed, but the size can change: remove it, muster sets it",
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::super::fixtures::*;
    use super::super::{Site, plan_at};

    #[test]
    fn the_sizes_follow_from_the_bounds_and_the_list() {
        for (spec, sizes) in [
            ("replicas: 4", &[4][..]),
            ("replicas: 4, elastic: {minReplicas: 2}", &[2, 3, 4]),
            ("replicas: 4, elastic: {maxReplicas: 6}", &[6]),
            ("replicas: 8, elastic: {minReplicas: 2, sizes: [8, 1, 2, 4, 2, 16]}", &[2, 4, 8]),
            ("elastic: {minReplicas: 1, maxReplicas: 2}", &[1, 2]),
        ] {
            let plan = planned(spec);
            assert_eq!((&plan.elastic.sizes[..], Some(&plan.replicas)), (sizes, sizes.last()), "{spec}");
        }
        assert_refused(
            "replicas: 2, elastic: {minReplicas: 3}",
            "spec.elastic.minReplicas",
            "more than the 2",
        );
        assert_refused("replicas: 3, elastic: {sizes: [2, 4]}", "spec.elastic.sizes", "lacks the 3");
        assert_refused("replicas: 2000, elastic: {minReplicas: 1}", "spec.elastic", "more than 1000 sizes");
        assert_warned("replicas: 4, elastic: {sizes: [2, 4]}", "spec.elastic.sizes", "set minReplicas");
    }

    #[test]
    fn each_size_has_its_own_variables_and_derived_values() {
        let spec = "replicas: 8, elastic: {minReplicas: 2, sizes: [2, 4, 8]}, hyperparameters: {micro: 16}, \
                    derivedHyperparameters: [{name: accum, expression: 512 // (micro * processes)}]";
        for (size, accum) in [(2, "16"), (8, "4")] {
            let rank = started(&plan_at(&job(spec), 1, Some(size), &Site::default()).unwrap(), 1, 0);
            assert_eq!(rank.words[2..4], ["--accum", accum]);
            assert_env(&rank, &format!("WORLD_SIZE={size} PET_NNODES={size} RANK=1"));
        }
    }

    #[test]
    fn a_size_in_the_middle_that_cannot_run_is_named() {
        let spec = "replicas: 4, elastic: {minReplicas: 2}, \
                    derivedHyperparameters: [{name: x, expression: 6 // (replicas - 3)}]";
        assert_refused(spec, "spec.derivedHyperparameters[0].expression", "with 3 replicas: ");
    }

    /// A pod cannot lose a variable of its spec, or gain a volume.
    #[test]
    fn the_pods_of_every_size_are_alike() {
        for launcher in [
            "",
            "launcher: {type: PerPod, processesPerReplica: 2}",
            "launcher: {type: MPI}",
            "launcher: {type: JAX}",
            "launcher: {type: TensorFlow}",
            "launcher: {type: Ray}",
            "launcher: {type: SageMaker}",
            "accelerator: {type: NPU, count: 8}",
            "accelerator: {type: GPU, count: 2}",
            "command: [env, mpirun, python, x.py]",
        ] {
            let job = job(&format!("replicas: 3, elastic: {{minReplicas: 1}}, {launcher}"));
            let [small, large] = [1, 3].map(|size| plan_at(&job, 1, Some(size), &Site::default()).unwrap());
            assert_eq!(small.devices.template, large.devices.template, "{launcher}");
            assert_eq!(small.container.scratch, large.container.scratch, "{launcher}");
            let [small, large] = [small, large].map(|plan| {
                BTreeSet::from_iter(plan.container.wiring.into_iter().map(|variable| variable.name))
            });
            assert!(large.is_subset(&small), "{launcher}: {:?}", large.difference(&small));
        }
    }

    #[test]
    fn what_cannot_change_its_size_is_refused_with_the_reason() {
        let elastic = |more: &str| format!("replicas: 4, elastic: {{minReplicas: 2}}, {more}");
        let tpu = "accelerator: {type: TPU, model: v5e, topology: 4x4}";
        assert_refused(&elastic(tpu), "spec.elastic", "come and go together");
        assert_refused(
            &format!("{tpu}, failurePolicy: {{spares: 1}}"),
            "spec.failurePolicy.spares",
            "together",
        );
        assert_refused(
            &elastic("accelerator: {type: IPU, count: 4}, launcher: {type: Poprun}"),
            "spec.elastic",
            "IPUs",
        );
        assert_refused(&elastic("launcher: {type: MPI, processes: 4}"), "spec.launcher.processes", "fixes");
        assert_refused(&elastic("launcher: {agent: false}"), "spec.elastic", "needs the agent");
        for command in [
            "torchrun, --nnodes, '4', x.py",
            "torchrun, '--nnodes=2:4', x.py",
            "sh, -c, 'cd /x && torchrun --nnodes=4 x.py'",
        ] {
            assert_refused(&elastic(&format!("command: [{command}]")), "spec.command", "a fixed --nnodes");
        }
        planned(&elastic("command: [torchrun, '--nnodes=$(MUSTER_REPLICAS)', x.py]"));
        assert_refused(
            &elastic("command: [mpirun, --bind-to, none, -np, '4', python, x.py]"),
            "spec.command",
            "a fixed -np",
        );
        planned(&elastic("command: [mpirun, python, x.py, -n, '4']"));
        assert_refused(&elastic("env: [{name: PET_NNODES, value: '4'}]"), "spec.env[0]", "is fixed");
        let recreate = "replicas: 2, failurePolicy: {spares: 1, restartStrategy: Recreate}";
        assert_refused(recreate, "spec.failurePolicy.spares", "never uses a spare");
        assert_warned("failurePolicy: {spares: 1}", "spec.failurePolicy.spares", "is ignored");
    }

    #[test]
    fn what_is_fixed_in_a_pod_is_refused_where_pods_move() {
        let claims = "volumeClaimTemplates: [{metadata: {name: data}, \
                      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}}]";
        let sidecar = |more: &str| {
            format!(
                "podTemplate: {{spec: {{containers: [{{name: s, image: i, args: [$(NODE_RANK)], {more}}}]}}}}"
            )
        };
        for moves in ["replicas: 2, elastic: {minReplicas: 1}", "replicas: 2, failurePolicy: {spares: 1}"] {
            assert_refused(
                &format!("{moves}, {claims}"),
                "spec.volumeClaimTemplates",
                "another replica's claim",
            );
            assert_refused(
                &format!("{moves}, {}", sidecar("")),
                "spec.podTemplate.spec.containers[0]",
                "NODE_RANK",
            );
            let mount = |name: &str| {
                format!(
                    "{moves}, volumes: [{{name: v}}], volumeMounts: [{{name: v, mountPath: /v, subPathExpr: $({name})}}]"
                )
            };
            assert_refused(&mount("NODE_RANK"), "spec.volumeMounts[0].subPathExpr", "cannot follow");
            planned(&mount("MUSTER_JOB"));
            let label = r#"env: [{name: R, valueFrom: {fieldRef: {fieldPath: "metadata.labels['muster.dev/replica']"}}}]"#;
            assert_refused(&format!("{moves}, {label}"), "spec.env[0].valueFrom", "cannot follow");
            planned(&format!("{moves}, {}", sidecar("env: [{name: NODE_RANK, value: '0'}]")));
            let script = r#"{name: s, image: i, args: ["printenv\tMASTER_ADDR"]}"#;
            let scripted = format!("{moves}, podTemplate: {{spec: {{containers: [{script}]}}}}");
            assert_refused(&scripted, "spec.podTemplate.spec.containers[0]", "MASTER_ADDR");
            let alike = "{name: s, image: i, env: [{name: REDIS_MASTER_ADDR, value: x}]}";
            planned(&format!("{moves}, podTemplate: {{spec: {{containers: [{alike}]}}}}"));
        }
    }
}
