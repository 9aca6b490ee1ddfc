//! `PerDevice` and `PerPod`: the variables that PyTorch, and all that is built on it, reads.

use super::command::option_value;
use super::reader::{Call, Reading};
use super::{Recipe, Request, Variables};
use crate::protocol::{StartMode, Text};

pub fn per_device(request: &Request, command: Vec<Text>) -> Recipe {
    let mut env = if request.shape.slots == 1 { pod_variables(request) } else { Variables::default() };
    env.extend(rank_variables(request));
    Recipe { start: StartMode::EachSlot, command, env, ..Recipe::default() }
}

pub fn per_pod(request: &Request, command: Vec<Text>) -> Recipe {
    if request.shape.slots == 1 {
        return per_device(request, command);
    }
    Recipe { start: StartMode::EachReplica, command, env: pod_variables(request), ..Recipe::default() }
}

/// Where rank 0 listens.
pub fn master_variables(request: &Request) -> Variables {
    let mut env = Variables::default();
    env.compute("MASTER_ADDR", "{{hosts[0]}}");
    env.set("MASTER_PORT", request.port);
    env
}

/// What torchrun would give a worker.
pub fn rank_variables(request: &Request) -> Variables {
    let (slots, processes) = (request.shape.slots, request.shape.processes);
    let mut env = node_variables(request);
    env.compute("RANK", "{{rank}}");
    env.compute("LOCAL_RANK", "{{local_rank}}");
    env.set("WORLD_SIZE", processes);
    if processes.is_multiple_of(slots) {
        env.set("LOCAL_WORLD_SIZE", slots);
    } else {
        env.compute("LOCAL_WORLD_SIZE", format!("{{{{ [{slots}, {processes} - replica * {slots}]|min }}}}"));
    }
    env.compute("GROUP_RANK", "{{replica}}");
    env.set("GROUP_WORLD_SIZE", request.devices.replicas);
    env.set("ROLE_NAME", "default");
    env.compute("ROLE_RANK", "{{rank}}");
    env.set("ROLE_WORLD_SIZE", processes);
    // It makes Lightning check its world against ours, where it would otherwise let one pod train alone.
    env.set("TORCHELASTIC_RUN_ID", request.identity.run_object_name());
    env.compute("TORCHELASTIC_RESTART_COUNT", "{{restarts}}");
    env
}

/// For a program that starts its pod's ranks. With `LOCAL_RANK` set, Lightning would start none.
pub fn pod_variables(request: &Request) -> Variables {
    let replicas = request.devices.replicas;
    let mut env = node_variables(request);
    env.compute("RANK", "{{replica}}");
    env.set("WORLD_SIZE", replicas);
    env.set("PET_NNODES", replicas);
    env.set("PET_NPROC_PER_NODE", request.shape.slots);
    env.compute("PET_NODE_RANK", "{{replica}}");
    env.compute("PET_MASTER_ADDR", "{{hosts[0]}}");
    env.set("PET_MASTER_PORT", request.port);
    // The c10d rendezvous ignores those two, and with no endpoint each pod would wait on its own loopback.
    if replicas > 1 && !chooses_static_master(request) {
        env.suggest(
            "PET_RDZV_ENDPOINT",
            Text::template(format!("{{{{hosts[0]|bracketed}}}}:{}", request.port)),
        );
    }
    // LLaMA-Factory, ms-swift and others write their own torchrun line from these.
    env.defer_suggestion("NNODES", Text::literal(replicas));
    env.defer_suggestion("NPROC_PER_NODE", Text::literal(request.shape.slots));
    // torchrun would otherwise kill its workers 30 s into a longer grace period.
    env.suggest("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", Text::literal(request.pod.grace_seconds));
    env
}

/// Whether the job gives torchrun's default rendezvous an address or a port, which an endpoint would override.
fn chooses_static_master(request: &Request) -> bool {
    let sets = |name: &str| request.spec.env.iter().any(|variable| variable.name == name);
    let names_master = |call: &Call| {
        call.has(&["--master-addr", "--master-port", "--main-process-ip", "--main-process-port"])
    };
    let names_other_backend =
        |call: &Call| option_value(&call.rest, "--rdzv-backend").is_some_and(|backend| backend != "static");
    let reading = Reading::of(request.spec);
    let has_master =
        sets("PET_MASTER_ADDR") || sets("PET_MASTER_PORT") || reading.launchers().any(names_master);
    has_master && !sets("PET_RDZV_BACKEND") && !reading.launchers().any(names_other_backend)
}

fn node_variables(request: &Request) -> Variables {
    let mut env = master_variables(request);
    env.compute("NODE_RANK", "{{replica}}");
    // Without these, a Lightning `Trainer()` trains a copy in each process and exits 0.
    env.suggest("PL_TRAINER_NUM_NODES", Text::literal(request.devices.replicas));
    env.suggest("PL_TRAINER_DEVICES", Text::literal(request.shape.slots));
    env
}

#[cfg(test)]
mod tests {
    use crate::plan::fixtures::*;
    use crate::protocol::Facts;

    const GANG: &str = "replicas: 2, accelerator: {type: GPU, count: 4}";

    #[test]
    fn ranks_cover_the_world_exactly() {
        let plan = planned(GANG);
        let ranks: Vec<_> =
            (0..8).map(|rank| started(&plan, rank / 4, rank % 4).env["RANK"].clone()).collect();
        assert_eq!(ranks, ["0", "1", "2", "3", "4", "5", "6", "7"]);
        let expected = "LOCAL_RANK=2 WORLD_SIZE=8 LOCAL_WORLD_SIZE=4 NODE_RANK=1 GROUP_RANK=1 ROLE_RANK=6 \
                        MASTER_ADDR=10.0.0.1 MASTER_PORT=29500 PL_TRAINER_DEVICES=4 PL_TRAINER_NUM_NODES=2 \
                        !PET_NNODES !TORCHELASTIC_USE_AGENT_STORE !ACCELERATE_USE_CPU";
        assert_env(&started(&plan, 1, 2), expected);
    }

    #[test]
    fn a_pod_launcher_counts_pods() {
        let plan =
            planned(&format!("{GANG}, command: [torchrun, x.py], env: [{{name: MASTER_PORT, value: '23'}}]"));
        let expected = "RANK=1 WORLD_SIZE=2 PET_NNODES=2 PET_NPROC_PER_NODE=4 PET_NODE_RANK=1 PET_MASTER_ADDR=10.0.0.1 \
                        MASTER_PORT=23 PET_MASTER_PORT=23 !LOCAL_RANK !TORCHELASTIC_RUN_ID";
        assert_env(&started(&plan, 1, 0), expected);
    }

    #[test]
    fn the_c10d_rendezvous_has_an_endpoint_wherever_torchrun_is_called() {
        for command in [
            "[torchrun, --rdzv_backend=c10d, x.py]",
            "[python, -m, torch.distributed.run, --rdzv-backend, c10d, --master-port, '1', x.py]",
            "[sh, -c, 'torchrun --master_addr=$MASTER_ADDR --rdzv_backend=$BACKEND x.py']",
            "[torchrun, --master-port=1, x.py], env: [{name: PET_RDZV_BACKEND, value: c10d}]",
            "[sh, run.sh], launcher: {type: PerPod}",
        ] {
            let plan = planned(&format!("{GANG}, command: {command}"));
            assert_env(&started(&plan, 1, 0), "PET_RDZV_ENDPOINT=10.0.0.1:29500");
        }
        let plan = planned("replicas: 2, command: [torchrun, x.py], launcher: {port: 77}");
        let on_ipv6 = plan.process(&plan.work.launch, &Facts::new(["fd00::1", "fd00::2"], &[])).unwrap();
        assert_env(&on_ipv6, "PET_RDZV_ENDPOINT=[fd00::1]:77");
    }

    #[test]
    fn no_endpoint_overrides_a_master_that_the_job_has_chosen() {
        for spec in [
            "replicas: 2, command: [torchrun, --master_port=1, x.py]",
            "replicas: 2, command: [sh, -c, 'torchrun --rdzv-backend static --master-addr $IB x.py']",
            "replicas: 2, command: [torchrun, x.py], env: [{name: PET_MASTER_PORT, value: '1'}]",
            "replicas: 1, command: [sh, run.sh]",
        ] {
            assert_env(&started(&planned(spec), 0, 0), "!PET_RDZV_ENDPOINT");
        }
    }

    #[test]
    fn a_tool_that_writes_its_own_torchrun_line_is_told_the_size_unless_the_user_or_the_image_says() {
        let spec = format!("{GANG}, command: [llamafactory-cli, train], launcher: {{type: PerPod}}");
        let plan = planned(&spec);
        assert_env(&started(&plan, 1, 0), "NNODES=2 NPROC_PER_NODE=4 NODE_RANK=1");
        let image = [("NNODES".to_owned(), "9".to_owned())].into();
        assert_env(&plan.work.launch.resolve(&met(&plan, &[]), &image).unwrap(), "!NNODES NPROC_PER_NODE=4");
        assert_env(&started(&planned(&(spec + ", env: [{name: NNODES, value: '1'}]")), 0, 0), "NNODES=1");
        assert_env(&started(&planned(GANG), 0, 0), "!NNODES !NPROC_PER_NODE");
    }

    #[test]
    fn one_process_per_replica_gets_both_sets() {
        for launcher in ["PerDevice", "PerPod"] {
            let plan = planned(&format!("replicas: 3, launcher: {{type: {launcher}}}"));
            assert_env(&started(&plan, 2, 0), "RANK=2 LOCAL_RANK=0 PET_NODE_RANK=2 ACCELERATE_USE_CPU=true");
        }
    }

    #[test]
    fn the_users_values_win_and_expand_for_each_process() {
        let env = "env: [{name: PYTHONUNBUFFERED, value: '0'}, {name: URL, value: 'tcp://$(MASTER_ADDR):$(MASTER_PORT)'}, \
                   {name: OUT, value: $(URL)/$(RANK)}], args: [--local_rank, $(LOCAL_RANK), $$(RANK)]";
        let process = started(&planned(&format!("{GANG}, {env}")), 1, 3);
        assert_env(&process, "PYTHONUNBUFFERED=0 OUT=tcp://10.0.0.1:29500/7");
        assert_eq!(process.words[2..], ["--local_rank", "3", "$(RANK)"]);
        assert_refused("env: [{name: RANK, value: '0'}]", "spec.env[0].name", "remove it");
    }

    #[test]
    fn processes_and_threads_follow_the_pod() {
        for (spec, slots, threads) in [
            ("resources: {limits: {cpu: 2}}", 1, 2),
            ("resources: {requests: {cpu: 64}}, accelerator: {type: NPU, count: 8}", 8, 8),
            ("resources: {limits: {cpu: 0.5}}, launcher: {processesPerReplica: 2}", 2, 1),
        ] {
            let plan = planned(spec);
            assert_eq!(plan.work.slots, slots);
            assert_env(&started(&plan, 0, 0), &format!("OMP_NUM_THREADS={threads}"));
        }
    }
}
