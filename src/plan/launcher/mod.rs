//! How a command becomes ranks. A launcher is one file and one arm of [`recipe`].

mod command;
mod driver;
mod hostfile;
mod infer;
mod jax;
mod mpi;
mod pitfalls;
mod poprun;
mod pytorch;
mod ray;
mod reader;
mod sagemaker;
mod tensorflow;
mod xla;

pub use self::command::hides_exit_codes;
pub use self::hostfile::{HOSTFILE, hostfile};
use super::environment::Variables;
use super::hyperparameters::Hyperparameters;
use super::pod::EffectivePod;
use super::{Devices, Findings, Identity, agent};
use crate::api::LauncherType::{
    Driver, JAX, MPI, PerDevice, PerPod, Poprun, Ray, SageMaker, TensorFlow, XLA,
};
use crate::api::{LAUNCHER_FIELDS, Launcher, LauncherType, TrainingJobSpec};
use crate::protocol::{File, Layout, StartMode, Text};

/// The launcher and the number of ranks. They are settled first, since derived hyperparameters can use them.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub launcher: LauncherType,
    pub agent: bool,
    /// Ranks per replica.
    pub slots: u32,
    /// Ranks in total.
    pub processes: u32,
}

/// What a launcher is given.
pub struct Request<'a> {
    pub spec: &'a TrainingJobSpec,
    pub identity: &'a Identity,
    pub devices: &'a Devices,
    pub hyperparameters: &'a Hyperparameters,
    pub pod: &'a EffectivePod,
    pub shape: Shape,
    pub port: u16,
}

/// What a launcher needs done.
#[derive(Default)]
pub struct Recipe {
    pub start: StartMode,
    pub command: Vec<Text>,
    /// What each rank runs, if `command` starts the rank wrapper.
    pub rank_command: Option<Vec<Text>>,
    /// What runs in every replica for as long as `command` does.
    pub daemon: Vec<Text>,
    pub env: Variables,
    pub folders: Vec<Text>,
    pub files: Vec<File>,
    /// Folders outside the agent's own that it must be able to write.
    pub scratch: Vec<&'static str>,
    pub failure_file: Option<Text>,
}

pub fn shape(
    spec: &TrainingJobSpec,
    devices: &Devices,
    hyperparameters: &Hyperparameters,
    findings: &mut Findings,
) -> Shape {
    command::check_first_word(spec, findings);
    let given = settings(spec);
    let usual_slots = given.processes_per_replica.unwrap_or(devices.count).clamp(1, 1024);
    let launcher = given.type_.unwrap_or_else(|| infer::launcher(spec, devices, usual_slots, findings));
    check_fields(&given, launcher, findings);
    let (slots, processes) = match launcher {
        PerDevice | PerPod | Driver | XLA | Ray => (usual_slots, None),
        JAX | TensorFlow => (1, None),
        MPI => (usual_slots, given.processes.map(|total| ("spec.launcher.processes".into(), total))),
        Poprun => (poprun::instances_per_replica(&given, devices, findings), None),
        SageMaker => sagemaker::size(hyperparameters, usual_slots, findings),
    };
    let processes = mpi::total(Layout::new(slots), devices.replicas, processes, findings);
    Shape { launcher, agent: agent::is_used(spec), slots, processes }
}

pub fn recipe(request: &Request, findings: &mut Findings) -> Recipe {
    let Request { spec, shape, .. } = request;
    let recipe = match shape.launcher {
        PerDevice => pytorch::per_device(request, command::line(request, findings)),
        PerPod => pytorch::per_pod(request, command::line(request, findings)),
        Driver => driver::own(request, findings),
        MPI => mpi::recipe(request, command::line(request, findings), Vec::new()),
        Poprun => poprun::recipe(request, command::line(request, findings)),
        XLA => xla::recipe(request, findings),
        JAX => jax::recipe(request, command::line(request, findings)),
        TensorFlow => tensorflow::recipe(request, command::line(request, findings)),
        SageMaker => sagemaker::recipe(request, findings),
        Ray => ray::recipe(request, command::line(request, findings)),
    };
    pitfalls::check(request, &recipe, findings);

    let several = recipe.start == StartMode::EachSlot && shape.slots > 1;
    if several || recipe.start == StartMode::Leader || !recipe.files.is_empty() {
        agent::require("spec.launcher.type", spec, findings);
    } else if settings(spec).agent == Some(true) {
        agent::require("spec.launcher.agent", spec, findings);
    }
    recipe
}

fn settings(spec: &TrainingJobSpec) -> Launcher {
    spec.launcher.clone().unwrap_or_default()
}

fn check_fields(given: &Launcher, launcher: LauncherType, findings: &mut Findings) {
    findings.refuse_unsuited("spec.launcher", &serde_json::json!(given), launcher, LAUNCHER_FIELDS);
    if matches!(launcher, JAX | TensorFlow)
        && given.processes_per_replica.is_some_and(|processes| processes > 1)
    {
        let message = format!("{launcher} drives all of a pod's devices from one process: remove it");
        findings.refuse("spec.launcher.processesPerReplica", message);
    }
}
