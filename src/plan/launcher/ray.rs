//! `Ray`: a Ray node in every pod, and the command once they have all joined.

use super::command::program_name;
use super::reader::Program;
use super::{Recipe, Request, Variables, settings};
use crate::api::AcceleratorType;
use crate::plan::container;
use crate::protocol::{File, StartMode, Text};

const SCRIPT: &str = "/muster/ray_cluster.py";

pub fn recipe(request: &Request, command: Vec<Text>) -> Recipe {
    let Request { spec, devices, port, .. } = request;
    // Every node and the program must have the same Python and Ray.
    let python = match command.first() {
        Some(first) if Program::of(program_name(spec)) == Program::Python => first.clone(),
        _ => Text::literal("python3"),
    };
    let script = [python, Text::path(SCRIPT)];

    let mut node = vec![
        Text::template("{{ 'worker' if replica else 'head' }}"),
        Text::template("--node-ip-address={{hosts[replica]}}"),
        container::cpus(spec).map_or(Text::template("--num-cpus={{cpus}}"), |cpus| {
            Text::Literal(format!("--num-cpus={cpus}"))
        }),
    ];
    if devices.family == AcceleratorType::GPU {
        node.push(Text::Literal(format!("--num-gpus={}", devices.count)));
    }
    node.extend(settings(spec).args.iter().map(|word| Text::user(word)));

    let mut env = Variables::default();
    env.compute("MASTER_ADDR", "{{hosts[0]}}");
    env.compute("NODE_RANK", "{{replica}}");
    env.compute("RAY_ADDRESS", format!("{{{{hosts[0]|bracketed}}}}:{port}"));
    // Some versions of Ray ask for the token only if they are told to.
    env.suggest("RAY_AUTH_MODE", Text::literal("token"));
    env.suggest("RAY_USAGE_STATS_ENABLED", Text::literal(0));
    Recipe {
        start: StartMode::Leader,
        command: [&script[..], &[Text::literal("run")], &command].concat(),
        daemon: [&script[..], &node].concat(),
        env,
        files: vec![File {
            path: Text::path(SCRIPT),
            content: Text::literal(include_str!("ray_cluster.py")),
        }],
        ..Recipe::default()
    }
}

#[cfg(test)]
mod tests {
    use crate::plan::fixtures::*;
    use crate::protocol::Launch;

    #[test]
    fn each_pod_runs_a_node_with_its_own_devices_and_replica_0_runs_the_command() {
        let plan = planned(
            "command: [/venv/bin/python, x.py], hyperparameters: {lr: 1}, replicas: 2, resources: {requests: {cpu: 6}}, \
             accelerator: {type: GPU, count: 4}, launcher: {type: Ray, args: [--object-store-memory=99]}",
        );
        let command = started(&plan, 0, 0);
        assert_eq!(command.words[2..].join(" "), "run /venv/bin/python x.py --lr 1");
        assert_env(
            &command,
            "RAY_ADDRESS=10.0.0.1:29500 RAY_AUTH_MODE=token !RANK !MASTER_PORT !OMP_NUM_THREADS",
        );
        let daemon = Launch { command: plan.work.daemon.clone(), env: Vec::new() };
        let node =
            |replica| plan.process(&daemon, &met(&plan, &[]).at(replica, 0, 4)).unwrap().words.join(" ");
        let options = "--num-cpus=6 --num-gpus=4 --object-store-memory=99";
        assert_eq!(
            node(1),
            format!("/venv/bin/python {} worker --node-ip-address=10.0.0.2 {options}", super::SCRIPT)
        );
        assert!(node(0).contains(" head --node-ip-address=10.0.0.1 "));
        assert_refused("launcher: {type: Ray, agent: false}", "spec.launcher.type", "agent: false");
    }
}
