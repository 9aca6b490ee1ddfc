//! Kubeflow's MPIJob. The launcher's command becomes a driver, in pods that are as the workers were.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::hosts::Hosts;
use super::part::Part;
use super::pod;
use super::{roles, run_policy};
use crate::json::{items, merged, put};

const NO_SSH: &str = "muster needs no sshd and no keys";
/// The default of a Kubernetes Job.
const JOB_BACKOFF_LIMIT: u32 = 6;

/// Version 1 is the Training Operator's, and the later ones are MPI Operator's.
pub fn convert(mut source: Part, name: &str, is_v1: bool) -> Result<Value> {
    let mut roles = source.part("mpiReplicaSpecs");
    let (mut launcher, mut worker) = (roles.part("Launcher"), roles.part("Worker"));
    ensure!(launcher.exists(), "spec.mpiReplicaSpecs has no Launcher");
    launcher.number("replicas");
    let workers = if worker.exists() { worker.number("replicas").unwrap_or(1) } else { 0 };
    let launcher_trains = source.take("runLauncherAsWorker") == true || workers == 0;
    worker.skip("restartPolicy", "the ranks restart together");

    let mut template = launcher.part("template");
    if worker.exists() {
        template = driver_in_worker(template, worker.part("template"))?;
    }
    let prefix = format!("{name}-worker-");
    let first = if launcher_trains { format!("{name}-launcher") } else { format!("{prefix}0") };
    let mut spec = pod::convert(template, "", &Hosts { first, prefix })?;
    spec["replicas"] = workers.saturating_add(launcher_trains.into()).into();
    spec["launcher"]["type"] = "Driver".into();
    spec["launcher"]["processesPerReplica"] = source.number("slotsPerWorker").unwrap_or(1).into();

    source.skip("sshAuthMountPath", NO_SSH);
    source.skip("mpiImplementation", "muster sets the variables of every MPI");
    source.skip("launcherCreationPolicy", "the driver starts when every replica is up");
    let mut policy = source.part("runPolicy");
    let restart_policy = run_policy::restart_policy(&mut launcher, if is_v1 { "Never" } else { "OnFailure" });
    // MPI Operator runs the launcher as a Job, which tries again under either restart policy.
    if is_v1 {
        run_policy::drop_unused_limit(&mut policy, &restart_policy);
    } else if policy.value["backoffLimit"].is_null() {
        put(&mut policy.value, &["backoffLimit"], JOB_BACKOFF_LIMIT.into());
    }
    run_policy::convert(policy, restart_policy, &mut spec);
    Ok(spec)
}

/// The workers' template, with the launcher's command and what that needs. Where both have a variable or a volume,
/// the workers' stays.
pub fn driver_in_worker(mut launcher: Part, mut worker: Part) -> Result<Part> {
    const MAIN: &str = "/spec/containers/0";
    let driver = launcher.value.pointer_mut(MAIN).and_then(Value::as_object_mut);
    let driver = driver.context("the launcher's template has no containers")?;
    let [command, args] = ["command", "args"].map(|field| driver.remove(field).unwrap_or_default());
    let shared = ["envFrom", "workingDir", "volumeMounts"].into_iter();
    let mut shared: Value = shared.filter_map(|field| Some((field, driver.get(field)?.clone()))).collect();
    // A launcher hides the devices from itself.
    let is_shared =
        |variable: &&Value| !variable["name"].as_str().is_some_and(|name| name.ends_with("_VISIBLE_DEVICES"));
    shared["env"] =
        driver.get("env").map(|env| items(env).filter(is_shared).cloned().collect::<Value>()).into();
    if items(&shared["env"]).len() > 0 {
        launcher.note("spec.containers[0].env", "is now set in every pod, for the ranks too");
    }
    (shared["command"], shared["args"]) = match command {
        Value::Null => {
            let has_program = args[0].as_str().is_some_and(|word| !word.starts_with('-'));
            ensure!(has_program, "the launcher runs its image's entry point: give it a command");
            launcher.note(
                "spec.containers[0].args",
                "is now the command, so the image's entry point no longer runs",
            );
            (args, Value::Null)
        }
        command => (command, args),
    };

    let own = worker.value.pointer_mut(MAIN).filter(|own| own.is_object());
    let own = own.context("the workers' template has no containers")?;
    let mut remove = |field: &&str| own.as_object_mut().and_then(|own| own.remove(*field)).is_some();
    let dropped = Vec::from_iter(
        ["command", "args", "readinessProbe", "livenessProbe"].into_iter().filter(&mut remove),
    );
    *own = merged(&[&shared, own]);
    worker.value = merged(&[&json!({"spec": {"volumes": launcher.value["spec"]["volumes"]}}), &worker.value]);
    for field in dropped {
        let message =
            format!("is left out: {NO_SSH}. If it did more than serve those, put that in spec.setup");
        worker.note(&format!("spec.containers[0].{field}"), message);
    }
    roles::drop_for(launcher, &worker.value, "Worker");
    Ok(worker)
}
