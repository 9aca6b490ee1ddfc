//! From a job to a [`Plan`]: every default resolved and every check made, without I/O.

mod accelerator;
mod agent;
mod bulk;
mod checkpoints;
mod code;
mod container;
mod elastic;
mod environment;
mod findings;
mod former_controllers;
mod hyperparameters;
mod identity;
mod kernel_limits;
mod launcher;
mod literal;
mod pod;
mod policy;
mod process;
mod scheduling;
mod setup;
mod sidecars;
mod site;
mod template;
mod volume_claims;
mod watching;
mod work;

#[cfg(test)]
pub mod fixtures;

pub use self::accelerator::{DeviceRequest, Devices, family_of, tpu_model};
pub use self::bulk::check_bulk;
pub use self::elastic::{Elastic, JOB_VARIABLES, PLACE_VARIABLES};
pub use self::findings::{Findings, Problem};
use self::hyperparameters::Unlisted;
pub use self::identity::{Identity, spec_hash};
use self::pod::EffectivePod;
pub use self::policy::Controls;
use self::scheduling::Scheduling;
pub use self::scheduling::{QUEUE_LABEL, SCHEDULING_ANNOTATIONS, TIME_LIMIT_LABEL, slice_size};
pub use self::sidecars::{CONTAINER_LISTS, INSTALLER, MAX_SIDECARS, is_sidecar};
pub use self::site::Site;
use self::volume_claims::VolumeClaim;
use self::work::MainContainer;
use crate::api::AcceleratorType::CPU;
use crate::api::{LauncherType, TrainingJob};
use crate::protocol::{Checkpoints, Logs, Metrics, Policy, StartMode, Work};

/// One run of a valid job, at one size. It holds all that rendering needs, and is not much larger than the spec's JSON.
#[derive(Clone, Debug)]
pub struct Plan {
    pub identity: Identity,
    pub replicas: u32,
    pub elastic: Elastic,
    /// Ranks in total.
    pub processes: u32,
    pub launcher: LauncherType,
    pub agent: bool,
    pub devices: Devices,
    pub pod: EffectivePod,
    pub container: MainContainer,
    pub volume_claims: Vec<VolumeClaim>,
    pub code_secrets: Vec<String>,
    /// What the agent does. A job without the agent uses only the command.
    pub work: Work,
    pub policy: Policy,
    pub metrics: Metrics,
    pub logs: Logs,
    pub checkpoints: Checkpoints,
    pub scheduling: Scheduling,
    /// What may be a mistake but need not be.
    pub warnings: Vec<Problem>,
}

impl Plan {
    /// Whether a pod has peers, or may get some by a resize.
    pub fn may_have_peers(&self) -> bool {
        self.replicas > 1 || self.elastic.wanted() > 1 || self.elastic.is_given
    }

    /// Whether the job's agents talk to each other or to a driver.
    pub fn needs_keys(&self) -> bool {
        self.agent && (self.may_have_peers() || self.work.start == StartMode::Leader)
    }

    /// Whether a pod can be replaced alone, or change its place. The hosts of a TPU slice come and go together.
    pub fn is_replaceable(&self) -> bool {
        self.agent && self.may_have_peers() && self.devices.slice_size.is_none()
    }

    pub fn agent_image(&self) -> Option<&str> {
        self.agent.then_some(&self.pod.agent_image.image)
    }
}

/// Plans one run of a job at the size that it wants, or lists all that is wrong with it at any size that it allows.
pub fn plan(job: &TrainingJob, run: u32, site: &Site) -> Result<Plan, Vec<Problem>> {
    let wanted = plan_size(job, run, elastic::wanted(&job.spec), None, site)?;
    for &size in wanted.elastic.sizes.iter().rev().skip(1) {
        resized(job, &wanted, size, site)?;
    }
    Ok(wanted)
}

/// Plans a run at this size, or else at the wanted one. To bound the work, the least is the only other size checked.
pub fn plan_at(job: &TrainingJob, run: u32, size: Option<u32>, site: &Site) -> Result<Plan, Vec<Problem>> {
    let wanted = plan_size(job, run, elastic::wanted(&job.spec), None, site)?;
    let (least, size) = (wanted.elastic.least(), size.unwrap_or(wanted.replicas));
    if ![size, wanted.replicas].contains(&least) {
        resized(job, &wanted, least, site)?;
    }
    if size == wanted.replicas { Ok(wanted) } else { resized(job, &wanted, size, site) }
}

/// The plan at another size. Pods outlast a resize, so they are as the wanted size needs them.
fn resized(job: &TrainingJob, wanted: &Plan, size: u32, site: &Site) -> Result<Plan, Vec<Problem>> {
    let name_size = |problem: Problem| {
        let noun = if size == 1 { "replica" } else { "replicas" };
        Problem { message: format!("with {size} {noun}: {}", problem.message), ..problem }
    };
    let planned = plan_size(job, wanted.identity.run, Some(size), Some(&wanted.elastic), site);
    let mut plan = planned.map_err(|problems| Vec::from_iter(problems.into_iter().map(name_size)))?;
    plan.devices.template.clone_from(&wanted.devices.template);
    plan.container.scratch.clone_from(&wanted.container.scratch);
    plan.warnings.clone_from(&wanted.warnings);
    Ok(plan)
}

/// Plans one size. `elastic` is that of the plan at the wanted size, or `None` when making that plan.
fn plan_size(
    job: &TrainingJob,
    run: u32,
    size: Option<u32>,
    elastic: Option<&Elastic>,
    site: &Site,
) -> Result<Plan, Vec<Problem>> {
    let spec = &job.spec;
    let mut findings = Findings::default();
    let identity = Identity::new(&job.metadata, run);
    identity.check(&mut findings);
    container::check(spec, &mut findings);
    template::check(spec, &mut findings);
    sidecars::check(spec, &mut findings);
    literal::check(job, &mut findings);

    let undeclared = &accelerator::Undeclared::find(spec, &mut findings);
    let accelerator = &undeclared.implied().or(spec.accelerator.as_ref()).cloned().unwrap_or_default();
    let defaults = site.accelerators.get(&accelerator.type_.unwrap_or(CPU)).cloned().unwrap_or_default();
    let site_template = defaults.pod_template.unwrap_or_default();
    template::check_node_terms(spec, &site_template).map_err(|problem| vec![problem])?;
    let pod = EffectivePod::new(job, &site_template, &site.agent);
    let model_label = defaults.model_label.as_deref();
    let given = accelerator::Given {
        accelerator,
        undeclared,
        spec,
        identity: &identity,
        pod: &pod,
        size,
        model_label,
    };
    let devices = accelerator::plan(&given, &mut findings);
    let port = container::master_port(spec, &mut findings);

    let mut hyperparameters = hyperparameters::given(spec, &mut findings);
    let shape = launcher::shape(spec, &devices, &hyperparameters, &mut findings);
    let (replicas, processes) = (devices.replicas, shape.processes);
    accelerator::check_sharing(&given, &devices, processes, &mut findings);
    let sizes = [("replicas", replicas), ("devices", devices.total()), ("processes", processes)];
    hyperparameters::derive(&mut hyperparameters, spec, &identity, &sizes, &mut findings);
    let unlisted =
        if shape.launcher == LauncherType::SageMaker { Unlisted::Unchanged } else { Unlisted::Integer };
    let hyperparameters = hyperparameters::settle_numbers(&hyperparameters, spec, unlisted);

    let request = launcher::Request {
        spec,
        identity: &identity,
        devices: &devices,
        hyperparameters: &hyperparameters,
        pod: &pod,
        shape,
        port,
    };
    code::check(spec, &mut findings);
    setup::check(spec, &mut findings);
    let (work, container) = work::assemble(&request, launcher::recipe(&request, &mut findings));
    let mut plan = Plan {
        policy: policy::plan(spec, pod.grace_seconds, &mut findings),
        metrics: watching::metrics(spec, &mut findings),
        logs: watching::logs(spec, &identity, &pod, &mut findings),
        checkpoints: checkpoints::plan(spec, &mut findings),
        volume_claims: volume_claims::plan(spec, replicas, &mut findings),
        code_secrets: spec.code.iter().flat_map(|code| code.secrets.clone()).collect(),
        scheduling: scheduling::plan(job, site, &pod, &mut findings),
        elastic: elastic.cloned().unwrap_or_else(|| elastic::plan(spec, replicas, &mut findings)),
        identity,
        replicas,
        processes,
        launcher: shape.launcher,
        agent: shape.agent,
        devices,
        pod,
        container,
        work,
        warnings: Vec::new(),
    };
    if elastic.is_none() {
        elastic::check(spec, &plan, &mut findings);
    }
    if findings.errors.is_empty() {
        kernel_limits::check(&plan, spec, &mut findings);
    }
    plan.warnings = findings.warnings;
    if findings.errors.is_empty() { Ok(plan) } else { Err(findings.errors) }
}
