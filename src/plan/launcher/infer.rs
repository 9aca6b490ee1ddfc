//! The launcher of a job that names none.

use super::command::{Program, Words, base_name};
use super::{Devices, Findings};
use crate::api::{AcceleratorType, LauncherType, TrainingJobSpec};

pub fn launcher(
    spec: &TrainingJobSpec,
    devices: &Devices,
    slots: u32,
    findings: &mut Findings,
) -> LauncherType {
    let words = Words::of(spec);
    match words.program {
        _ if spec.command.is_empty() => LauncherType::PerPod,
        Program::Deepspeed if words.has(&["--no_ssh"]) => LauncherType::PerPod,
        Program::Mpirun | Program::Horovodrun | Program::Poprun | Program::Deepspeed => LauncherType::Driver,
        Program::Torchrun | Program::Accelerate => LauncherType::PerPod,
        _ if devices.family == AcceleratorType::TPU => LauncherType::PerPod,
        Program::Python if devices.family == AcceleratorType::IPU => LauncherType::Poprun,
        Program::Python => LauncherType::PerDevice,
        Program::Shell | Program::Other => {
            if slots > 1 {
                let message = format!(
                    "muster cannot tell how `{}` starts its ranks: set PerDevice if it is one rank ({slots} start in \
                     each pod), PerPod if it starts its pod's ranks itself, or Driver if it calls mpirun",
                    base_name(spec)
                );
                findings.refuse("spec.launcher.type", message);
            }
            LauncherType::PerDevice
        }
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
