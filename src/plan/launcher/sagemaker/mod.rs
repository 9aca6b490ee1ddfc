//! `SageMaker`: a script or a toolkit entry point, in the surroundings that SageMaker would give it.

mod contract;
mod python;

use serde_json::Value;

use super::{Findings, Hyperparameters, Recipe, Request, Variables, command, mpi, pytorch};
use crate::api::Style;
use crate::protocol::{File, Text};

const CODE: &str = "/opt/ml/code";
const CONFIG: &str = "/opt/ml/input/config";
const MODEL: &str = "/opt/ml/model";
const OUTPUT: &str = "/opt/ml/output";
const OUTPUT_DATA: &str = "/opt/ml/output/data";
const OUTPUT_INTERMEDIATE: &str = "/opt/ml/output/intermediate";
const MODULES: &str = "/muster/python";
const SOURCE: &str = "sagemaker_submit_directory";

/// Each setting's name in the Chainer container, then in the toolkit.
const USE_MPI: [&str; 2] = ["sagemaker_use_mpi", "sagemaker_mpi_enabled"];
const SLOTS: [&str; 2] = ["sagemaker_process_slots_per_host", "sagemaker_mpi_num_of_processes_per_host"];
const PROCESSES: [&str; 2] = ["sagemaker_num_processes", "sagemaker_mpi_num_processes"];
const MPI_OPTIONS: [&str; 2] = ["sagemaker_additional_mpi_options", "sagemaker_mpi_custom_mpi_options"];

/// Modes in which an entry point starts its pod's ranks itself.
const OWN_LAUNCHERS: [&str; 4] = [
    "sagemaker_torch_distributed_enabled",
    "sagemaker_parameter_server_enabled",
    "sagemaker_multi_worker_mirrored_strategy_enabled",
    "sagemaker_pytorch_xla_multi_worker_enabled",
];
/// Modes in which it waits for sshd on every host.
const SSH_LAUNCHERS: [&str; 2] =
    ["sagemaker_pytorch_ddp_enabled", "sagemaker_distributed_dataparallel_enabled"];

/// Keys that the toolkit keeps to itself, where it hands other `sagemaker_` keys to the framework.
const TOOLKIT_KEYS: [&str; 9] = [
    "sagemaker_program",
    SOURCE,
    "sagemaker_region",
    "sagemaker_job_name",
    "sagemaker_container_log_level",
    "sagemaker_s3_output",
    "sagemaker_enable_cloudwatch_metrics",
    "_tuning_objective_metric",
    "default_user_module_name",
];

fn is_reserved(key: &str) -> bool {
    key.starts_with("sagemaker_") || TOOLKIT_KEYS.contains(&key)
}

fn field(key: &str) -> String {
    format!("spec.hyperparameters.{key}")
}

/// A setting under either of its names, with the field that holds it. SageMaker's users write them as strings.
fn setting<T>(
    all: &Hyperparameters,
    names: [&str; 2],
    expected: &str,
    parse: impl Fn(&str) -> Option<T>,
    findings: &mut Findings,
) -> Option<(String, T)> {
    let mut given = names.iter().filter_map(|name| Some((field(name), python::variable(all.get(*name)?))));
    let (field, text) = given.next()?;
    if given.next().is_some_and(|(_, other)| !other.eq_ignore_ascii_case(&text)) {
        findings.refuse(&field, format!("disagrees with {}: keep one", names[1]));
    }
    let value = parse(&text);
    if value.is_none() {
        findings.refuse(&field, format!("must be {expected}"));
    }
    Some((field, value?))
}

/// Ranks per replica, and a smaller total if one is asked for.
pub fn size(
    all: &Hyperparameters,
    usual_slots: u32,
    findings: &mut Findings,
) -> (u32, Option<(String, u32)>) {
    let slots = |text: &str| text.parse().ok().filter(|slots| (1..=1024).contains(slots));
    let slots = setting(all, SLOTS, "a whole number from 1 to 1024", slots, findings);
    let total = setting(all, PROCESSES, "a whole number", |text| text.parse().ok(), findings);
    (slots.map_or(usual_slots, |(_, slots)| slots), total)
}

pub fn recipe(request: &Request, findings: &mut Findings) -> Recipe {
    let mut all = request.hyperparameters.clone();
    let is_entry_point =
        matches!(command::program_name(request.spec), "" | "train") || all.contains_key("sagemaker_program");
    let use_mpi = uses_mpi(request, is_entry_point, findings);
    if is_entry_point {
        // The toolkit makes an argument of whatever is in the file.
        let omitted = request.spec.hyperparameter_format.iter().flat_map(|format| &format.omit);
        for key in omitted.filter(|key| !is_reserved(key)) {
            all.remove(key);
        }
    }
    // The toolkit's own MPI mode needs sshd. It runs as one rank of our mpirun instead.
    all.extend(USE_MPI.map(|key| (key.to_owned(), Value::Bool(false))));

    let arguments = arguments(request, &all, findings);
    let passed = if is_entry_point { Vec::new() } else { arguments.clone() };
    let mut command = command::followed_by(request.spec, passed, findings);
    if request.spec.command.is_empty() {
        command.insert(0, Text::literal("train"));
    }
    let mut recipe = if use_mpi {
        mpi::recipe(request, command, mpi_options(&all, findings))
    } else {
        pytorch::per_pod(request, command)
    };

    recipe.env.extend(contract::variables(request, &all, &arguments));
    recipe.env.defer("SAGEMAKER_BASE_DIR", Text::path("/opt/ml"));
    recipe.files.extend(contract::files(request, &all));
    // A volume over all of /opt/ml would hide the code that the image has there.
    recipe.scratch.extend([CONFIG, MODEL, OUTPUT]);
    recipe.folders.extend([MODEL, OUTPUT_DATA, OUTPUT_INTERMEDIATE].map(Text::path));
    recipe.failure_file = Some(Text::path("/opt/ml/output/failure"));
    if is_entry_point && use_mpi && request.shape.slots > 1 {
        skip_install(&mut recipe);
        if all.get(SOURCE).is_some_and(|source| source != CODE) && !request.pod.mounts_over(CODE) {
            let message = format!("a pod's ranks race to unpack it: put the code in {CODE} instead");
            findings.warn(field(SOURCE), message);
        }
    }
    recipe
}

fn uses_mpi(request: &Request, is_entry_point: bool, findings: &mut Findings) -> bool {
    let all = request.hyperparameters;
    let is_on =
        |key: &&str| all.get(*key).is_some_and(|value| python::variable(value).eq_ignore_ascii_case("true"));
    for key in SSH_LAUNCHERS.into_iter().filter(|key| is_entry_point && is_on(key)) {
        findings.refuse(field(key), format!("this mode needs sshd: set {} instead", USE_MPI[1]));
    }
    let own_launcher = OWN_LAUNCHERS.into_iter().find(|key| is_entry_point && is_on(key));
    let asked = setting(all, USE_MPI, "true or false", |text| text.to_lowercase().parse().ok(), findings);
    if let (Some((field, true)), Some(other)) = (&asked, own_launcher) {
        findings.refuse(field, format!("{other} starts the ranks too: keep one"));
    }
    let use_mpi = asked.map_or(request.devices.replicas > 1 && own_launcher.is_none(), |(_, on)| on);
    let mut for_mpi = [SLOTS, PROCESSES, MPI_OPTIONS].into_iter().flatten();
    if let Some(key) = for_mpi.find(|key| !use_mpi && all.contains_key(*key)) {
        let message = format!("MPI is off, so each pod runs one process: set {} or remove this", USE_MPI[1]);
        findings.warn(field(key), message);
    }
    use_mpi
}

fn arguments(request: &Request, all: &Hyperparameters, findings: &mut Findings) -> Vec<String> {
    let format = request.spec.hyperparameter_format.clone().unwrap_or_default();
    if format.style.is_some_and(|style| style != Style::None)
        || format.lists.is_some()
        || !format.switches.is_empty()
        || format.first.is_some()
    {
        let message = "SageMaker has its own format: keep only `omit` and `floats`, or `style: None`";
        findings.refuse("spec.hyperparameterFormat", message);
    }
    let passed = |key: &String| format.style.is_none() && !is_reserved(key) && !format.omit.contains(key);
    let flag = |key: &str| format!("{}{key}", if key.chars().count() == 1 { "-" } else { "--" });
    all.iter()
        .filter(|(key, _)| passed(key))
        .flat_map(|(key, value)| [flag(key), python::argument(value)])
        .collect()
}

fn mpi_options(all: &Hyperparameters, findings: &mut Findings) -> Vec<Text> {
    let split =
        |text: &str| shlex::split(text).filter(|words| !words.iter().any(|word| command::sets_count(word)));
    let options =
        setting(all, MPI_OPTIONS, "options for mpirun, with closed quotes and without -n", split, findings);
    options.into_iter().flat_map(|(_, words)| words).map(Text::Literal).collect()
}

/// The older toolkit pip-installs the code folder unless this module exists, and ranks of one pod would race.
fn skip_install(recipe: &mut Recipe) {
    let path = Text::path(&format!("{MODULES}/default_user_module_name.py"));
    recipe.files.push(File { path, content: Text::literal("") });
    recipe.env.defer_suggestion("PYTHONPATH", Text::path(MODULES));
    recipe.env.defer("PYTHONPATH", Text::Joined(vec![Text::user("$(PYTHONPATH):"), Text::path(MODULES)]));
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use crate::plan::fixtures::*;
    use crate::protocol::StartMode;

    fn spec(more: &str) -> String {
        format!("replicas: 2, launcher: {{type: SageMaker}}, {more}")
    }

    #[test]
    fn a_script_gets_arguments_channels_and_variables() {
        let plan = planned(&spec(
            "hyperparameters: {sagemaker_use_mpi: 'False', lr: 1.0e-5, k: 3, with-dash: '0.10'}, \
             volumeMounts: [{name: data, mountPath: /opt/ml/input/data/train/}]",
        ));
        assert_ne!(plan.work.start, StartMode::Leader);
        let process = started(&plan, 1, 0);
        assert_eq!(process.words[2..].join(" "), "-k 3 --lr 1e-05 --with-dash 0.10");
        let expected = r#"SM_HOSTS=["10.0.0.1","10.0.0.2"] SM_CURRENT_HOST=10.0.0.2 SM_HP_WITH-DASH=0.10 SM_CHANNELS=["train"]
                          SM_CHANNEL_TRAIN=/opt/ml/input/data/train SM_MODEL_DIR=/opt/ml/model !SM_HP_SAGEMAKER_USE_MPI"#;
        assert_env(&process, expected);
        let whole: Value = serde_json::from_str(&process.env["SM_TRAINING_ENV"]).unwrap();
        assert_eq!((&whole["is_master"], &whole["hyperparameters"]["k"]), (&json!(false), &json!(3)));
    }

    #[test]
    fn an_entry_point_runs_under_our_mpirun_and_reads_the_file() {
        let plan = planned(&spec(
            "command: [], hyperparameters: {sagemaker_mpi_enabled: true, sagemaker_process_slots_per_host: '2', \
             sagemaker_additional_mpi_options: -x 'A=b c', tag: '007'}",
        ));
        assert_eq!(started(&plan, 0, 0).words[..5], ["mpirun", "-n", "4", "-x", "A=b c"]);
        assert_eq!(wrapped(&plan, 0, 0).words, ["train"]);
        let file = written(&plan, &met(&plan, &[]), "/opt/ml/input/config/hyperparameters.json").unwrap();
        let file: Value = serde_json::from_str(&file).unwrap();
        assert_eq!((&file["sagemaker_mpi_enabled"], &file["tag"]), (&json!("false"), &json!("007")));
    }

    #[test]
    fn an_entry_point_does_not_see_omitted_keys() {
        let plan =
            planned(&spec("command: [], hyperparameters: {a: 1, b: 2}, hyperparameterFormat: {omit: [a]}"));
        let file = written(&plan, &met(&plan, &[]), "/opt/ml/input/config/hyperparameters.json").unwrap();
        assert!(file.starts_with(r#"{"b":"2","#), "{file}");
    }

    #[test]
    fn an_entry_point_with_its_own_launcher_runs_once_per_pod() {
        let entry = |keys: &str| spec(&format!("command: [], hyperparameters: {{{keys}}}"));
        let torchrun = "sagemaker_torch_distributed_enabled: true";
        assert_ne!(planned(&entry(torchrun)).work.start, StartMode::Leader);
        let both = entry(&format!("{torchrun}, sagemaker_use_mpi: true"));
        assert_refused(&both, "spec.hyperparameters.sagemaker_use_mpi", "keep one");
        let ddp = "sagemaker_pytorch_ddp_enabled";
        assert_refused(&entry(&format!("{ddp}: true")), &super::field(ddp), "sshd");
    }

    #[test]
    fn risky_settings_get_a_warning() {
        let slots = "sagemaker_process_slots_per_host";
        let off = spec(&format!("hyperparameters: {{{slots}: 2, sagemaker_use_mpi: false}}"));
        assert_warned(&off, &super::field(slots), "MPI is off");
        let unpacked =
            spec(&format!("command: [], hyperparameters: {{{slots}: 2, {}: /src}}", super::SOURCE));
        assert_warned(&unpacked, &super::field(super::SOURCE), "race");
    }

    #[test]
    fn unclear_settings_are_refused() {
        let field = "spec.hyperparameters.sagemaker_use_mpi";
        assert_refused(&spec("hyperparameters: {sagemaker_use_mpi: maybe}"), field, "true or false");
        assert_refused(
            &spec("hyperparameters: {sagemaker_use_mpi: true, sagemaker_mpi_enabled: false}"),
            field,
            "keep one",
        );
    }
}
