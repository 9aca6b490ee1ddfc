//! Commands that are known to train alone, or to hang, and the words that mend them.

use std::collections::BTreeSet;

use super::command::{is_option, option_value, sets_count};
use super::reader::{Call, Place, Program, Reading};
use super::{Findings, Recipe, Request, infer, settings};
use crate::api::{AcceleratorType, LauncherType};
use crate::protocol::{StartMode, Text};

const COMMAND: &str = "spec.command";
const TORCHRUN_SWITCHES: [&str; 7] =
    ["--standalone", "-m", "--module", "--no-python", "--run-path", "--virtual-local-rank", "--use-env"];
const TORCHRUN_OPTIONS: &str = "help nnodes nproc-per-node rdzv-backend rdzv-endpoint rdzv-id rdzv-conf standalone \
    max-restarts monitor-interval start-method event-log-handler role module no-python run-path log-dir redirects tee \
    local-ranks-filter duplicate-stdout-filters duplicate-stderr-filters node-rank master-addr master-port local-addr \
    logs-specs numa-binding signals-to-handle shutdown-timeout virtual-local-rank";

/// Options and the values that muster has for them.
type Wiring = [(&'static str, &'static str)];

const ACCELERATE_WIRING: &Wiring = &[
    ("--num_machines", "$(MUSTER_REPLICAS)"),
    ("--machine_rank", "$(NODE_RANK)"),
    ("--num_processes", "$(MUSTER_PROCESSES)"),
    ("--main_process_ip", "$(MASTER_ADDR)"),
    ("--main_process_port", "$(MASTER_PORT)"),
];
/// accelerate allows only one of these, and any of them overrides a config file's choice.
const ACCELERATE_MODES: [&str; 6] =
    ["--multi_gpu", "--use_deepspeed", "--use_fsdp", "--use_megatron_lm", "--tpu", "--config_file"];
const DEEPSPEED_WIRING: &Wiring = &[
    ("--hostfile", "$(MUSTER_HOSTFILE)"),
    ("--node_rank", "$(NODE_RANK)"),
    ("--master_addr", "$(MASTER_ADDR)"),
    ("--master_port", "$(MASTER_PORT)"),
];

pub fn check(request: &Request, recipe: &Recipe, findings: &mut Findings) {
    let reading = Reading::of(request.spec);
    let is_plain = reading.plain().is_some();
    let is_inferred = settings(request.spec).type_.is_none();
    let chose_launcher = is_plain
        && is_inferred
        && infer::from_program(&reading, request.devices, request.shape.slots).is_some();
    for call in reading.launchers() {
        let mut found = Findings::default();
        if is_plain || is_inferred {
            check_nesting(request, recipe, call, &mut found);
        }
        check_options(request, recipe, call, &mut found);
        // A wrapper or a script may do what cannot be seen from here, so there a refusal is only a warning.
        let is_sure = call.place == Place::First || (chose_launcher && !call.may_have_more_options());
        if !is_sure {
            found.warnings.append(&mut found.errors);
        }
        found.errors.into_iter().for_each(|problem| findings.refuse(problem.field, problem.message));
        found.warnings.into_iter().for_each(|problem| findings.warn(problem.field, problem.message));
    }
    check_launcher_args(request, recipe, findings);
}

fn check_options(request: &Request, recipe: &Recipe, call: &Call, findings: &mut Findings) {
    let several_pods = request.devices.replicas > 1;
    let mut lacks = |options: &[&str], fix: &str| {
        if several_pods && !call.has(options) {
            findings.refuse(COMMAND, format!("would train in one pod only: add `{fix}`"));
        }
    };
    match call.program {
        Program::Horovodrun => lacks(
            &["--hostfile", "-hostfile", "-H", "--hosts", "--host-discovery-script", "--config-file"],
            "-np $(MUSTER_PROCESSES) --hostfile $(MUSTER_HOSTFILE)",
        ),
        Program::Poprun => lacks(&["--host", "-H"], "--host $(POPRUN_HOSTS)"),
        Program::Deepspeed if several_pods => deepspeed(request, call, findings),
        Program::Torchrun => torchrun(request, recipe, call, findings),
        Program::Accelerate => accelerate(request, call, findings),
        _ => {}
    }
}

fn check_launcher_args(request: &Request, recipe: &Recipe, findings: &mut Findings) {
    if request.shape.launcher == LauncherType::Ray {
        return;
    }
    let args = settings(request.spec).args;
    if !args.is_empty() && recipe.rank_command.is_none() {
        findings
            .refuse("spec.launcher.args", "are words for mpirun, which this job does not use: remove them");
    } else if args.iter().any(|word| sets_count(word)) {
        findings
            .refuse("spec.launcher.args", "muster gives the number of ranks: set launcher.processes instead");
    }
}

/// A launcher under a launcher starts the ranks many times over, or only in one pod.
fn check_nesting(request: &Request, recipe: &Recipe, call: &Call, findings: &mut Findings) {
    let per_rank = recipe.rank_command.is_some() || recipe.start == StartMode::EachSlot;
    let in_each_slot = per_rank && request.shape.slots > 1;
    let several_pods = request.devices.replicas > 1;
    let right = match call.program {
        Program::Mpirun | Program::Horovodrun | Program::Poprun
            if recipe.rank_command.is_some() || (recipe.start != StartMode::Leader && several_pods) =>
        {
            "Driver"
        }
        Program::Torchrun if recipe.start == StartMode::Leader && several_pods => "PerPod",
        Program::Mpirun if in_each_slot => "Driver",
        Program::Torchrun | Program::Accelerate | Program::Deepspeed if in_each_slot => "PerPod",
        _ => return,
    };
    let (name, usual) = (&call.name, request.shape.launcher);
    let message = match settings(request.spec).type_ {
        Some(_) => format!("`{name}` starts ranks itself: set it to {right}, or remove it"),
        None if request.spec.command.is_empty() => format!(
            "`{name}` would start its own ranks in each pod: set it to {right} and put the image's entry point \
             first in spec.command, or set it to {usual} if that is meant"
        ),
        None => format!(
            "each copy of the command would start its own ranks with `{name}`: set it to {right}, or to {usual} \
             if that is meant"
        ),
    };
    findings.refuse("spec.launcher.type", message);
}

fn torchrun(request: &Request, recipe: &Recipe, call: &Call, findings: &mut Findings) {
    let (replicas, slots) = (request.devices.replicas, request.shape.slots);
    let own = torchrun_options(&call.rest);
    let has = |option: &str| own.iter().any(|word| word == option);
    let literal = |name| option_value(own, name).filter(|value| call.is_literal(value));
    if request.pod.host_network && option_value(own, "--rdzv-backend") == Some("c10d") {
        let message = "with hostNetwork, c10d fails wherever nodes' names do not resolve: remove --rdzv-backend, \
                       --rdzv-endpoint and --rdzv-id, since muster gives torchrun addresses";
        findings.warn(COMMAND, message);
    }
    let mut alone = |option: &str| {
        findings.refuse(
            COMMAND,
            format!("with {option}, torchrun hangs or trains alone: remove it, muster sets it"),
        );
    };
    if replicas > 1 && has("--standalone") {
        alone("--standalone");
    }
    for option in ["--rdzv-endpoint", "--master-addr"] {
        if replicas > 1
            && literal(option).is_some_and(|host| host.starts_with("localhost") || host.starts_with("127."))
        {
            alone(&format!("{option} on loopback"));
        }
    }
    if literal("--nnodes").and_then(|nodes| nodes.parse().ok()).is_some_and(|nodes: u32| nodes != replicas) {
        alone(&format!("--nnodes other than {replicas}"));
    }
    if replicas > 1 && literal("--node-rank").is_some() {
        alone("one --node-rank for all pods");
    }
    let follows_devices = |processes: &str| request.devices.count > 0 && ["auto", "gpu"].contains(&processes);
    if literal("--nproc-per-node")
        .is_some_and(|processes| processes.parse() != Ok(slots) && !follows_devices(processes))
    {
        let message = format!(
            "--nproc-per-node overrides the {slots} planned: remove it and set launcher.processesPerReplica"
        );
        findings.warn(COMMAND, message);
    }

    if has("--") {
        return;
    }
    let flags = recipe.command.iter().filter_map(|word| match word {
        Text::Literal(word) => word.strip_prefix("--")?.split('=').next(),
        _ => None,
    });
    let keys: BTreeSet<_> = flags.filter(|key| request.hyperparameters.contains_key(*key)).collect();
    for key in keys.into_iter().filter(|key| confuses_torchrun(key)) {
        let message =
            format!("torchrun takes --{key} for one of its own options: put `--` before the script's name");
        findings.refuse(format!("spec.hyperparameters.{key}"), message);
    }
}

/// The words before the script's name.
fn torchrun_options(words: &[String]) -> &[String] {
    let mut end = 0;
    while let Some(option) = words.get(end).filter(|word| word.starts_with('-')) {
        let is_switch = option == "--" || TORCHRUN_SWITCHES.iter().any(|name| is_option(option, name));
        end += if is_switch || option.contains('=') { 1 } else { 2 };
    }
    &words[..end.min(words.len())]
}

/// argparse gives up on a flag that starts two of its options, even after the script's name.
fn confuses_torchrun(key: &str) -> bool {
    let spellings = TORCHRUN_OPTIONS.split(' ').flat_map(|name| [name.to_owned(), name.replace('-', "_")]);
    let mut started: Vec<_> = spellings.filter(|name| name.starts_with(key)).collect();
    started.dedup();
    started.len() > 1 && !started.iter().any(|name| name == key)
}

fn accelerate(request: &Request, call: &Call, findings: &mut Findings) {
    let Request { devices, shape, port, .. } = request;
    if shape.processes == 1 || devices.family == AcceleratorType::TPU {
        return;
    }
    check_own_rank(request, call, "--machine_rank", findings);
    let has_mode = call.has(&ACCELERATE_MODES);
    let mut fix = missing(ACCELERATE_WIRING, |option| call.has(&[option]));
    let on_cpu = devices.is_cpu_only();
    if !has_mode {
        fix.insert(0, "--multi_gpu".into());
    }
    let add = format!("before the script's name, add `{}`", fix.join(" "));
    let spans_pods =
        ["--num_machines", "--machine_rank", "--main_process_ip"].iter().all(|option| call.has(&[option]));

    if call.has(&["--config_file"]) {
        if devices.replicas > 1 && !call.has(&["--machine_rank"]) {
            findings.warn(COMMAND, format!("one config file cannot give each pod its own rank: {add}"));
        }
    } else if call.has(&["--cpu"]) {
        if shape.slots > 1 {
            let message = format!("with --cpu, accelerate starts one process in a pod: remove it and, {add}");
            findings.refuse(COMMAND, message);
        }
    } else if on_cpu && !(has_mode && call.has(&["--num_processes"])) {
        findings.refuse(COMMAND, format!("on the CPU, `accelerate launch` trains independent copies: {add}"));
    } else if devices.replicas > 1 && call.has(&["--num_processes", "--num_machines"]) && !spans_pods {
        findings.refuse(COMMAND, format!("accelerate is told only part of the gang's shape: {add}"));
    } else if *port != 29500 && !call.has(&["--main_process_port"]) {
        findings
            .warn("spec.launcher.port", "accelerate ignores it: add `--main_process_port=$(MASTER_PORT)`");
    }
}

fn deepspeed(request: &Request, call: &Call, findings: &mut Findings) {
    let has = |option: &str| {
        call.has(&[option])
            || (option == "--hostfile" && (call.has(&["-H"]) || request.pod.mounts_over("/job/hostfile")))
    };
    let per_pod = has("--no_ssh");
    if !per_pod && has("--hostfile") {
        return;
    }
    check_own_rank(request, call, "--node_rank", findings);
    let mut fix = Vec::from_iter((!per_pod).then(|| "--no_ssh".to_owned()));
    fix.extend(missing(DEEPSPEED_WIRING, has));
    if !fix.is_empty() {
        let message = format!(
            "deepspeed would train in one pod only: before the script's name, add `{}`",
            fix.join(" ")
        );
        findings.refuse(COMMAND, message);
    }
}

/// The words for the options that a command lacks.
fn missing(wiring: &Wiring, has: impl Fn(&str) -> bool) -> Vec<String> {
    wiring
        .iter()
        .filter(|(option, _)| !has(option))
        .map(|(option, value)| format!("{option}={value}"))
        .collect()
}

/// Every pod runs the same command, so a number here makes them all one node.
fn check_own_rank(request: &Request, call: &Call, option: &str, findings: &mut Findings) {
    let fixed = option_value(&call.rest, option).is_some_and(|rank| rank.parse::<u32>().is_ok());
    if fixed && request.devices.replicas > 1 {
        let message = format!("every pod would claim the same rank, and hang: write `{option}=$(NODE_RANK)`");
        findings.refuse(COMMAND, message);
    }
}

#[cfg(test)]
mod tests {
    use crate::plan::fixtures::*;

    fn spec(command: &str) -> String {
        format!("replicas: 2, command: {:?}", command.split(' ').collect::<Vec<_>>())
    }

    #[test]
    fn a_command_that_trains_alone_is_refused_with_the_words_to_add() {
        for (command, words) in [
            ("torchrun --standalone x.py", "--standalone"),
            ("python -m torch.distributed.run --rdzv_endpoint localhost:0 x.py", "loopback"),
            ("torchrun --nnodes=1 x.py", "other than 2"),
            ("torchrun --node_rank 0 x.py", "--node-rank"),
            ("accelerate launch x.py", "add `--multi_gpu --num_machines=$(MUSTER_REPLICAS)"),
            ("accelerate launch --num_processes 2 x.py", "independent copies"),
            ("accelerate launch --use_fsdp x.py", "add `--num_machines="),
            ("accelerate launch --multi_gpu --num_processes 2 x.py", "only part"),
            ("accelerate launch --config_file f --machine_rank 0 x.py", "--machine_rank=$(NODE_RANK)"),
            ("deepspeed x.py", "--hostfile=$(MUSTER_HOSTFILE)"),
            ("deepspeed --no_ssh --hostfile f x.py", "add `--node_rank=$(NODE_RANK)"),
            ("deepspeed --no_ssh --node_rank 0 x.py", "the same rank"),
            ("horovodrun -np 2 python x.py", "--hostfile"),
            ("poprun python x.py", "--host $(POPRUN_HOSTS)"),
        ] {
            assert_refused(&spec(command), "spec.command", words);
        }
    }

    #[test]
    fn the_suggested_words_and_the_scripts_own_flags_pass() {
        for command in [
            &format!(
                "accelerate launch --multi_gpu {} x.py",
                super::missing(super::ACCELERATE_WIRING, |_| false).join(" ")
            ),
            "deepspeed --hostfile $(MUSTER_HOSTFILE) x.py",
            "torchrun --nnodes 2 --node-rank $(NODE_RANK) x.py --standalone",
        ] {
            assert_eq!(planned(&spec(command)).warnings, []);
        }
    }

    #[test]
    fn a_launcher_under_a_launcher_is_refused() {
        for (command, launcher, right) in [
            ("torchrun x.py", "type: PerDevice, processesPerReplica: 2", "PerPod"),
            ("torchrun x.py", "type: Driver", "PerPod"),
            ("mpirun x", "type: MPI", "Driver"),
            ("mpirun x", "type: PerPod", "Driver"),
        ] {
            assert_refused(
                &format!("{}, launcher: {{{launcher}}}", spec(command)),
                "spec.launcher.type",
                right,
            );
        }
    }

    #[test]
    fn a_hyperparameter_that_torchrun_would_take_is_refused() {
        for key in ["r", "m", "d", "s", "l", "log", "node", "start", "run", "local", "master"] {
            let hyperparameters = format!("hyperparameters: {{{key}: 8, lr: 1, role: x}}");
            let field = format!("spec.hyperparameters.{key}");
            assert_refused(&format!("{}, {hyperparameters}", spec("torchrun x.py")), &field, "`--`");
            planned(&format!("{}, {hyperparameters}", spec("torchrun -- x.py")));
        }
        planned(&format!("{}, hyperparameters: {{lr: 1, role: x, steps: 2}}", spec("torchrun x.py")));
    }

    #[test]
    fn the_checks_see_behind_wrappers_and_into_scripts() {
        let two_each = |command: &str| format!("{command}, launcher: {{processesPerReplica: 2}}");
        assert_refused(&two_each(&spec("uv run torchrun --nnodes 1 x.py")), "spec.command", "other than 2");
        assert_refused(&spec("env A=1 horovodrun python x.py"), "spec.command", "--hostfile");
        assert_warned(&spec("uv run torchrun --nnodes 1 x.py"), "spec.command", "other than 2");
        assert_warned(&spec("/start.sh accelerate launch x.py"), "spec.command", "independent copies");
        let typed = spec("env mpirun x") + ", launcher: {type: PerPod}";
        assert_warned(&typed, "spec.launcher.type", "set it to Driver");

        let script = |line: &str| two_each(&format!("replicas: 2, command: [sh, -c, {line:?}]"));
        assert_refused(&script("cd /x; torchrun --node_rank=0 x.py"), "spec.command", "--node-rank");
        assert_warned(
            &script("if alone; then torchrun --standalone x.py; fi"),
            "spec.command",
            "--standalone",
        );
        let variables = script("torchrun --node_rank=$RANK --nproc_per_node `nproc --all` x.py");
        assert_eq!(planned(&variables).warnings, []);
    }

    #[test]
    fn c10d_on_the_hosts_network_gets_a_warning() {
        let c10d = spec("torchrun --rdzv_backend=c10d --rdzv_endpoint=$(MASTER_ADDR) x.py");
        assert_eq!(planned(&c10d).warnings, []);
        assert_warned(
            &(c10d + ", podTemplate: {spec: {hostNetwork: true}}"),
            "spec.command",
            "remove --rdzv-backend",
        );
    }

    #[test]
    fn what_is_only_suspect_gets_a_warning() {
        assert_warned(
            "replicas: 2, command: [sh, -c, torchrun --standalone x.py]",
            "spec.command",
            "--standalone",
        );
        // --multi_gpu would replace the file's FSDP or DeepSpeed with plain DDP.
        assert_warned(
            &spec("accelerate launch --config_file f x.py"),
            "spec.command",
            "add `--num_machines=",
        );
        assert_warned(&spec("torchrun --nproc_per_node=8 x.py"), "spec.command", "processesPerReplica");
        let codes = format!("{}, failurePolicy: {{fatalExitCodes: [2]}}", spec("torchrun x.py"));
        assert_warned(&codes, "spec.failurePolicy.fatalExitCodes", "into 1");
    }
}
