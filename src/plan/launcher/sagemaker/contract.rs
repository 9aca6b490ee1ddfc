//! What SageMaker gives a container: files for the toolkit, and the variables that the toolkit makes of them.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::python::{dumps, encoded, variable};
use super::{CODE, CONFIG, MODEL, OUTPUT, OUTPUT_DATA, OUTPUT_INTERMEDIATE, Request, Variables, is_reserved};
use crate::api::AcceleratorType;
use crate::plan::hyperparameters::Hyperparameters;
use crate::protocol::{File, Text};

const DATA: &str = "/opt/ml/input/data";
const HOSTS: &str = "{{hosts|tojson|replace(' ', '')}}";
const RESOURCES: &str = r#"{"current_host":"{{hosts[replica]}}","hosts":{{hosts|tojson|replace(' ', '')}},"network_interface_name":"{{interface}}"}"#;

pub fn files(request: &Request, all: &Hyperparameters) -> Vec<File> {
    let strings: Hyperparameters =
        all.iter().map(|(key, value)| (key.clone(), encoded(value).into())).collect();
    let contents = [
        ("hyperparameters", Text::Literal(dumps(&strings.into()))),
        ("resourceconfig", Text::template(RESOURCES)),
        ("inputdataconfig", Text::Literal(dumps(&channel_config(request)))),
    ];
    contents
        .map(|(name, content)| File { path: Text::path(&format!("{CONFIG}/{name}.json")), content })
        .into()
}

fn channel_config(request: &Request) -> Value {
    request.pod.mounts_in(DATA).map(|channel| (channel, json!({"TrainingInputMode": "File"}))).collect()
}

pub fn variables(request: &Request, all: &Hyperparameters, arguments: &[String]) -> Variables {
    let (reserved, own): (Hyperparameters, Hyperparameters) =
        all.clone().into_iter().partition(|(key, _)| is_reserved(key));
    let mut env = Variables::default();
    for (key, value) in
        own.iter().filter(|(key, _)| key.bytes().all(|byte| byte.is_ascii_graphic() && byte != b'='))
    {
        env.set(&format!("SM_HP_{}", key.to_uppercase()), variable(value));
    }
    let channels: BTreeSet<_> = request.pod.mounts_in(DATA).collect();
    for channel in &channels {
        env.set(&format!("SM_CHANNEL_{}", channel.to_uppercase()), format!("{DATA}/{channel}"));
    }
    env.set("SM_CHANNELS", dumps(&json!(channels)));
    env.set("SM_USER_ARGS", dumps(&json!(arguments)));

    let job_name = reserved.get("sagemaker_job_name").map_or(request.identity.name.clone(), variable);
    env.suggest("TRAINING_JOB_NAME", Text::literal(&job_name));

    let mut fields = fields(request, &reserved, own);
    fields.extend(one_instance_group());
    fields.push(("job_name", None, Field::Known(job_name.into())));
    fields.sort_by_key(|(key, ..)| *key);
    let mut whole = vec![Text::literal("{")];
    for (index, (key, name, field)) in fields.into_iter().enumerate() {
        whole.push(Text::Literal(format!("{}\"{key}\":", if index == 0 { "" } else { "," })));
        whole.push(field.as_json());
        if let Some(name) = name {
            field.set(name, &mut env);
        }
    }
    whole.push(Text::literal("}"));
    env.defer("SM_TRAINING_ENV", Text::Joined(whole));
    env
}

/// A value in `SM_TRAINING_ENV`.
enum Field {
    Known(Value),
    /// A Jinja expression that gives a string.
    Text(String),
    /// A template for JSON.
    Json(&'static str),
}

impl Field {
    fn path(path: &str) -> Self {
        Self::Text(format!("root ~ '{path}'"))
    }

    fn as_json(&self) -> Text {
        match self {
            Self::Known(value) => Text::Literal(dumps(value)),
            Self::Text(expression) => Text::Template(format!("{{{{({expression})|tojson}}}}")),
            Self::Json(template) => Text::template(*template),
        }
    }

    fn set(self, name: &str, env: &mut Variables) {
        match self {
            Self::Known(value) => env.set(name, variable(&value)),
            Self::Text(expression) => env.defer(name, Text::Template(format!("{{{{{expression}}}}}"))),
            Self::Json(template) => env.defer(name, Text::template(template)),
        }
    }
}

/// A key of `SM_TRAINING_ENV`, the variable that repeats it, and its value.
type Entry = (&'static str, Option<&'static str>, Field);

fn fields(request: &Request, reserved: &Hyperparameters, own: Hyperparameters) -> Vec<Entry> {
    let setting = |key: &str, default: Value| Field::Known(reserved.get(key).cloned().unwrap_or(default));
    let script = request.spec.command.iter().chain(&request.spec.args).find(|word| word.ends_with(".py"));
    let script = reserved
        .get("sagemaker_program")
        .and_then(Value::as_str)
        .or(script.map(String::as_str))
        .unwrap_or_default();
    let folders =
        request.pod.mounts_in(DATA).map(|channel| (channel, json!(format!("{DATA}/{channel}")))).collect();
    let gpus = if request.devices.family == AcceleratorType::GPU { request.devices.count } else { 0 };
    let neurons = if request.devices.is_neuron { request.shape.slots } else { 0 };
    let cpus = crate::plan::container::cpus(request.spec)
        .map_or(Field::Json("{{cpus}}"), |cpus| Field::Known(cpus.into()));
    let framework = reserved.iter().filter(|(key, _)| !super::TOOLKIT_KEYS.contains(&key.as_str()));
    let framework = framework.map(|(key, value)| (key.clone(), value.clone())).collect();
    vec![
        ("additional_framework_parameters", Some("SM_FRAMEWORK_PARAMS"), Field::Known(framework)),
        ("channel_input_dirs", None, Field::Known(folders)),
        ("current_host", Some("SM_CURRENT_HOST"), Field::Text("hosts[replica]".into())),
        ("framework_module", Some("SM_FRAMEWORK_MODULE"), Field::Known(Value::Null)),
        ("hosts", Some("SM_HOSTS"), Field::Json(HOSTS)),
        ("hyperparameters", Some("SM_HPS"), Field::Known(own.into())),
        ("input_config_dir", Some("SM_INPUT_CONFIG_DIR"), Field::path(CONFIG)),
        ("input_data_config", Some("SM_INPUT_DATA_CONFIG"), Field::Known(channel_config(request))),
        ("input_dir", Some("SM_INPUT_DIR"), Field::path("/opt/ml/input")),
        ("is_master", None, Field::Json("{{(replica == 0)|tojson}}")),
        ("log_level", Some("SM_LOG_LEVEL"), setting("sagemaker_container_log_level", 20.into())),
        ("master_hostname", None, Field::Text("hosts[0]".into())),
        ("model_dir", Some("SM_MODEL_DIR"), Field::path(MODEL)),
        ("module_dir", Some("SM_MODULE_DIR"), setting(super::SOURCE, CODE.into())),
        ("module_name", Some("SM_MODULE_NAME"), Field::Known(script.trim_end_matches(".py").into())),
        ("network_interface_name", Some("SM_NETWORK_INTERFACE_NAME"), Field::Text("interface".into())),
        ("num_cpus", Some("SM_NUM_CPUS"), cpus),
        ("num_gpus", Some("SM_NUM_GPUS"), Field::Known(gpus.into())),
        ("num_neurons", Some("SM_NUM_NEURONS"), Field::Known(neurons.into())),
        ("output_data_dir", Some("SM_OUTPUT_DATA_DIR"), Field::path(OUTPUT_DATA)),
        ("output_dir", Some("SM_OUTPUT_DIR"), Field::path(OUTPUT)),
        ("output_intermediate_dir", Some("SM_OUTPUT_INTERMEDIATE_DIR"), Field::path(OUTPUT_INTERMEDIATE)),
        ("resource_config", Some("SM_RESOURCE_CONFIG"), Field::Json(RESOURCES)),
        ("user_entry_point", Some("SM_USER_ENTRY_POINT"), Field::Known(script.into())),
    ]
}

/// What the toolkit says of hosts that are all alike.
fn one_instance_group() -> [Entry; 8] {
    let known = |key, name, value| (key, Some(name), Field::Known(value));
    [
        known("current_instance_group", "SM_CURRENT_INSTANCE_GROUP", json!("homogeneousCluster")),
        known("current_instance_group_hosts", "SM_CURRENT_INSTANCE_GROUP_HOSTS", json!([])),
        known("current_instance_type", "SM_CURRENT_INSTANCE_TYPE", json!("local")),
        known("distribution_instance_groups", "SM_DISTRIBUTION_INSTANCE_GROUPS", json!([])),
        known("instance_groups", "SM_INSTANCE_GROUPS", json!([])),
        known("instance_groups_dict", "SM_INSTANCE_GROUPS_DICT", json!({})),
        known("is_hetero", "SM_IS_HETERO", json!(false)),
        ("distribution_hosts", None, Field::Json(HOSTS)),
    ]
}
