//! Joins what the accelerator and the launcher ask for into the agent's work and the pod's variables.

use k8s_openapi::api::core::v1::EnvVar;

use super::environment::Variables;
use super::launcher::{HOSTFILE, Recipe, Request, hostfile};
use super::{code, container, hyperparameters, setup, watching};
use crate::api::{AcceleratorType, LauncherType, SuccessPolicy};
use crate::protocol::{Launch, Ranks, StartMode, Text, Variable, Work, references};

const SHARED_MEMORY: &str = "/dev/shm";

/// What muster must know of the `trainer` container, and what it adds to it.
#[derive(Clone, Debug)]
pub struct MainContainer {
    pub image: String,
    /// How many of the command's words are `command` and not `args`. With none, the image's entry point runs.
    pub command_words: usize,
    /// `MASTER_PORT`.
    pub port: u16,
    /// muster's variables in the pod spec.
    pub wiring: Vec<Variable>,
    /// The user's variables in the pod spec.
    pub env: Vec<EnvVar>,
    /// Paths that need an empty, writable folder.
    pub scratch: Vec<String>,
}

pub fn assemble(request: &Request, recipe: Recipe) -> (Work, MainContainer) {
    let Request { spec, devices, pod, shape, .. } = request;
    let mut env = common_variables(request);
    env.extend(watching::variables(spec));
    env.extend(devices.env.clone());
    if recipe.start == StartMode::EachSlot || recipe.rank_command.is_some() {
        env.extend(devices.rank_env.clone());
    }
    env.extend(recipe.env);
    let (wiring, env) = env.split(&spec.env, shape.agent);

    let ranks = recipe.rank_command.map(|command| Ranks {
        total: shape.processes,
        rank_from: ["OMPI_COMM_WORLD_RANK", "PMI_RANK"].map(String::from).into(),
        local_rank_from: ["OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID"].map(String::from).into(),
        abort_notice: Some("application called MPI_Abort".into()),
        launch: Launch { command, env: env.clone() },
    });

    let mut scratch = recipe.scratch;
    scratch.push(SHARED_MEMORY);
    scratch.extend(pod.read_only_root.then_some("/tmp"));
    scratch.retain(|path| !pod.mounts_over(path));
    let leftovers = scratch.iter().filter(|path| **path == SHARED_MEMORY).chain(&devices.leftovers);

    let hostfile = hostfile(HOSTFILE, &format!(" slots={}", shape.slots));
    let work = Work {
        start: recipe.start,
        slots: shape.slots,
        code: code::plan(spec),
        setup: setup::plan(spec, &wiring, &env),
        launch: Launch { command: recipe.command, env },
        ranks,
        daemon: recipe.daemon,
        folders: recipe.folders,
        files: [vec![hostfile], devices.files.clone(), recipe.files, watching::files(spec)].concat(),
        leftovers: leftovers.map(|path| path.to_string()).collect(),
        devices: devices.device_files().iter().map(|path| path.to_string()).collect(),
        shares_devices: false,
        // On a node's own network, the other ports are those of the whole node.
        awaits_sidecars: pod.has_restarting_sidecar && !pod.host_network,
        ends_with_rank_zero: spec.success_policy == Some(SuccessPolicy::RankZero),
        needs_cold_start: devices.family == AcceleratorType::TPU,
        memory_request: container::memory_request(spec),
        interactive: false,
        failure_file: recipe.failure_file,
        share: devices.share.clone(),
    };
    // A variable that refers to itself, as in `PATH=$(PATH):/x`, is left to the agent, which can see the image's value.
    let is_circular =
        |given: &EnvVar| given.value.as_ref().is_some_and(|value| references(value).contains(&&*given.name));
    let container = MainContainer {
        image: spec.image.clone(),
        command_words: spec.command.len(),
        port: request.port,
        wiring,
        env: spec.env.iter().filter(|given| !(shape.agent && is_circular(given))).cloned().collect(),
        scratch: scratch.into_iter().map(String::from).collect(),
    };
    (work, container)
}

fn common_variables(request: &Request) -> Variables {
    let Request { spec, identity, devices, shape, .. } = request;
    let mut env = Variables::default();
    env.set("MUSTER_JOB", &identity.name);
    env.set("MUSTER_RUN", identity.run);
    env.set("MUSTER_RUN_ID", identity.run_id());
    env.compute("MUSTER_RESTARTS", "{{restarts}}");
    env.set("MUSTER_REPLICAS", devices.replicas);
    env.set("MUSTER_PROCESSES", shape.processes);
    let all =
        hyperparameters::settle_numbers(request.hyperparameters, spec, hyperparameters::Unlisted::Integer);
    env.set("MUSTER_HYPERPARAMETERS", hyperparameters::json(&all));
    env.defer("MUSTER_HOSTFILE", Text::path(HOSTFILE));

    env.suggest("PYTHONUNBUFFERED", Text::literal(1));
    // PyTorch dies looking up its cache folder when the uid has no name.
    env.suggest("USER", Text::template("{{user}}"));
    // Gloo otherwise trusts the host name, which on a node's own network often resolves to loopback.
    env.defer_suggestion("GLOO_SOCKET_IFNAME", Text::template("{{interface}}"));
    if request.pod.several_interfaces {
        // NCCL otherwise takes the first it finds, which may be a bridge. The `=` rules out longer names.
        env.defer_suggestion("NCCL_SOCKET_IFNAME", Text::template("={{interface}}"));
    }
    match container::cpus(spec) {
        // Ray sets it for each task, from the CPUs that the task asks for.
        _ if shape.launcher == LauncherType::Ray => {}
        Some(cpus) => env.suggest("OMP_NUM_THREADS", Text::literal((cpus / shape.slots).max(1))),
        None => {
            let threads = format!("{{{{ [cpus // {}, 1]|max }}}}", shape.slots);
            env.defer_suggestion("OMP_NUM_THREADS", Text::Template(threads));
        }
    }
    // Without it, accelerate and Transformers train a copy in each process and exit 0.
    if devices.is_cpu_only() && shape.processes > 1 && shape.launcher != LauncherType::XLA {
        env.suggest("ACCELERATE_USE_CPU", Text::literal(true));
    }
    env
}

#[cfg(test)]
mod tests {
    use crate::plan::fixtures::*;

    #[test]
    fn a_rank_of_any_launcher_has_the_runs_id() {
        for launcher in ["PerDevice", "PerPod", "Driver", "MPI", "JAX", "TensorFlow", "Ray"] {
            let plan =
                planned(&format!("replicas: 2, launcher: {{type: {launcher}}}, args: [$(MUSTER_RUN_ID)]"));
            let rank = if launcher == "MPI" { wrapped(&plan, 1, 0) } else { started(&plan, 0, 0) };
            let id = plan.identity.run_id();
            assert_eq!([rank.env.get("MUSTER_RUN_ID"), rank.words.last()], [Some(&id); 2], "{launcher}");
        }
    }
}
