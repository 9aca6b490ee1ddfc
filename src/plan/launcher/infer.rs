//! The launcher of a job that names none.

use super::command::{program_name, unsplit};
use super::reader::{Call, Place, Program, Reading};
use super::{Devices, Findings};
use crate::api::LauncherType::{Driver, PerDevice, PerPod, Poprun};
use crate::api::{AcceleratorType, LauncherType, TrainingJobSpec};
use crate::plan::agent;

pub fn launcher(
    spec: &TrainingJobSpec,
    devices: &Devices,
    slots: u32,
    findings: &mut Findings,
) -> LauncherType {
    // A job that names no accelerator is not refused for the ranks of an implied one: its command starts once.
    let is_implied = devices.undeclared.implied().is_some();
    if is_implied && !agent::is_used(spec) {
        return PerPod;
    }
    if let Some(launcher) = from_program(&Reading::of(spec), devices, slots) {
        return launcher;
    }
    if spec.command.is_empty() || devices.family == AcceleratorType::TPU {
        return PerPod;
    }
    if Program::of(program_name(spec)) == Program::Python {
        return for_python(devices);
    }
    match unsplit(spec) {
        _ if slots == 1 => {}
        Some(message) => findings.refuse("spec.command[0]", message),
        None if is_implied => return PerPod,
        None => {
            let message = format!(
                "muster cannot tell how `{}` starts its ranks: set PerDevice if it is one rank ({slots} start in \
                 each pod), PerPod if it starts its pod's ranks itself, or Driver if it calls mpirun",
                program_name(spec)
            );
            findings.refuse("spec.launcher.type", message);
        }
    }
    PerDevice
}

/// The launcher that the command's program calls for, if that is plain and makes a difference.
pub fn from_program(reading: &Reading, devices: &Devices, slots: u32) -> Option<LauncherType> {
    // Whatever else a script does, one that holds torchrun must start once in each pod.
    let per_pod = || {
        let is_per_pod = |call| for_call(call, devices) == Some(PerPod) && call.place < Place::Argument;
        if reading.launchers().all(is_per_pod) { reading.launchers().next() } else { None }
    };
    let call = reading.plain().or_else(per_pod)?;
    let launcher = for_call(call, devices)?;
    // Unless this holds, the command runs once in each pod either way, which is right.
    let differs =
        (launcher == Driver && devices.replicas > 1) || (slots > 1 && devices.family != AcceleratorType::TPU);
    (call.place == Place::First || differs).then_some(launcher)
}

fn for_call(call: &Call, devices: &Devices) -> Option<LauncherType> {
    match call.program {
        Program::Deepspeed if call.has(&["--no_ssh"]) => Some(PerPod),
        Program::Deepspeed if call.may_have_more_options() => None,
        Program::Mpirun | Program::Horovodrun | Program::Poprun | Program::Deepspeed => Some(Driver),
        Program::Torchrun | Program::Accelerate => Some(PerPod),
        Program::Python => Some(for_python(devices)),
        Program::Shell | Program::Other => None,
    }
}

fn for_python(devices: &Devices) -> LauncherType {
    match devices.family {
        AcceleratorType::TPU => PerPod,
        AcceleratorType::IPU => Poprun,
        _ => PerDevice,
    }
}

#[cfg(test)]
mod tests {
    use crate::api::LauncherType::*;
    use crate::plan::fixtures::*;

    #[test]
    fn the_first_word_decides() {
        let gpus = "type: GPU, count: 2";
        for (command, accelerator, launcher) in [
            ("/usr/bin/python3.12, x.py", gpus, PerDevice),
            ("python, -m, train", gpus, PerDevice),
            ("python, -u, -m, torch.distributed.run, x.py", gpus, PerPod),
            ("torchrun, x.py", gpus, PerPod),
            ("accelerate, launch, x.py", gpus, PerPod),
            ("mpiexec.hydra, x", gpus, Driver),
            ("deepspeed, x.py", gpus, Driver),
            ("deepspeed, --no_ssh, x.py", gpus, PerPod),
            ("./run.sh", "type: GPU", PerDevice),
            ("./run.sh", "type: TPU, model: v5e, topology: 2x2", PerPod),
            ("python, x.py", "type: IPU, count: 2", Poprun),
            ("", gpus, PerPod),
        ] {
            let plan = planned(&format!("command: [{command}], accelerator: {{{accelerator}}}"));
            assert_eq!((plan.launcher, plan.agent), (launcher, !command.is_empty()), "{command}");
        }
        assert_refused(
            "command: [./run.sh], accelerator: {type: GPU, count: 2}",
            "spec.launcher.type",
            "PerDevice",
        );
    }

    fn gang(command: &str, replicas: u32, gpus: u32) -> String {
        format!("{command}, replicas: {replicas}, accelerator: {{type: GPU, count: {gpus}}}")
    }

    #[test]
    fn a_program_behind_wrappers_decides_where_it_is_plain() {
        for (command, replicas, gpus, launcher) in [
            ("command: [bash, -c], args: [mpirun -x PATH ./bench]", 2, 1, Driver),
            ("command: [/opt/nvidia/nvidia_entrypoint.sh], args: [mpirun, ./solve]", 2, 1, Driver),
            ("command: [python, -um, torch.distributed.run, x.py]", 1, 2, PerPod),
            ("command: [sh, -c, pip install a && torchrun x.py]", 2, 2, PerPod),
            ("command: [uv, run, x.py]", 2, 2, PerDevice),
            ("command: [sh, -c, cd /x && exec python x.py]", 2, 2, PerDevice),
            ("command: [sh, -c, mpirun x], launcher: {type: Driver}", 1, 1, Driver),
        ] {
            let plan = planned(&gang(command, replicas, gpus));
            assert_eq!((plan.launcher, plan.warnings), (launcher, vec![]), "{command}");
        }
        let installs = gang("command: [sh, -c, pip install a && python x.py]", 1, 2);
        assert_refused(&installs, "spec.launcher.type", "cannot tell");
    }

    #[test]
    fn a_driver_that_is_not_plain_gets_a_warning() {
        for (command, fix) in [
            ("command: [], args: [mpirun, -n, '2', ./solve]", "entry point first in spec.command"),
            ("command: [/start.sh], args: [mpirun, -n, '2', ./solve]", "set it to Driver"),
            ("command: [sh, -c, python x.py && mpirun -n 1 check]", "set it to Driver"),
        ] {
            assert_warned(&gang(command, 2, 1), "spec.launcher.type", fix);
            assert_eq!(planned(&(gang(command, 2, 1) + ", launcher: {type: PerPod}")).warnings, []);
        }
    }

    #[test]
    fn a_job_that_was_right_before_its_program_could_be_seen_keeps_its_launcher() {
        for (command, replicas, launcher) in [
            ("command: [sh, -c, torchrun x.py]", 2, PerDevice),
            ("command: [python, -um, torch.distributed.run, x.py]", 2, PerDevice),
            ("command: [python, -u, -m, torch.distributed.run, x.py]", 2, PerPod),
            ("command: [sh, -c, mpirun -n 4 x]", 1, PerDevice),
            ("command: [sh, -c, deepspeed $OPTIONS x.py]", 2, PerDevice),
            ("command: [env, torchrun, --standalone, x.py]", 2, PerDevice),
            ("command: [env, mpirun, x], launcher: {type: PerPod}", 2, PerPod),
        ] {
            assert_eq!(planned(&gang(command, replicas, 1)).launcher, launcher, "{command}");
        }
    }

    #[test]
    fn what_needs_the_agent_says_how_to_get_it() {
        assert_refused(
            "launcher: {agent: false, processesPerReplica: 2}",
            "spec.launcher.type",
            "agent: false",
        );
        assert_refused("command: [], launcher: {type: MPI}", "spec.launcher.type", "spec.command");
        assert_refused("command: [], launcher: {agent: true}", "spec.launcher.agent", "spec.command");
    }
}
