//! Kubeflow's `elasticPolicy`. Its bounds only tell torchrun how many nodes to accept, and make no pods.

use std::sync::LazyLock;

use regex::{Captures, Regex};
use serde_json::{Value, json};

use super::part::Part;

/// The least and the most replicas.
pub type Bounds = (u64, u64);

const SIZE: &str = "$(MUSTER_REPLICAS)";
/// A count or a range of nodes, with its option.
static NODES: LazyLock<Result<Regex, regex::Error>> = LazyLock::new(|| {
    let option = "--nnodes|--num[-_]machines|--num[-_]nodes";
    Regex::new(&format!(r#"(?<option>(?:{option})[= ]+["']?)(?<least>\d+)(?::(?<most>\d+))?"#))
});

/// `spec` has the number of pods that the source asks for. Only an autoscaler changes that.
pub fn convert(policy: &Part, bounds: Option<Bounds>, is_autoscaled: bool, spec: &mut Value) {
    let pods = spec["replicas"].as_u64().unwrap_or(1);
    let (least, most) = bounds.unwrap_or((pods, pods));
    let could_run = if is_autoscaled { most } else { pods };
    // The command's own count wins over the variable that Kubeflow sets.
    let (least, most) = take_bounds_in_command(policy, spec).unwrap_or((least, most));
    let size = could_run.min(most);
    if size != pods || size != most || bounds.is_some_and(|(_, most)| most != size) {
        let (least, most) = bounds.unwrap_or((least, most));
        let why = match is_autoscaled {
            true => "the job now takes as many as there is room for, up to",
            false => "with no autoscaler, Kubeflow trains on",
        };
        policy.note(
            "",
            format!("allows {least} to {most} replicas, and the job asks for {pods}: {why} {size}"),
        );
    }
    spec["replicas"] = pods.max(least).min(size).into();
    if least < size {
        spec["elastic"] = json!({"minReplicas": least, "maxReplicas": size});
    }
}

/// The bounds that the command has, in its words or in a variable. A range gives way to the gang's present size.
fn take_bounds_in_command(policy: &Part, spec: &mut Value) -> Option<Bounds> {
    let (nodes, mut bounds) = (NODES.as_ref().ok()?, None);
    let mut take = |option: &str, text: &mut String| {
        let line = format!("{option}{text}");
        let rewritten = nodes.replace_all(&line, |found: &Captures| {
            let (least, most) = (&found["least"], found.name("most").map(|most| most.as_str()));
            bounds = least.parse().ok().zip(most.unwrap_or(least).parse().ok());
            let Some(most) = most else { return found[0].to_owned() };
            policy.note("", format!("the command's {least}:{most} nodes are now {SIZE}, the gang's size"));
            format!("{}{SIZE}", &found["option"])
        });
        *text = rewritten[option.len()..].into();
    };
    let is_count =
        |it: &&mut Value| ["NNODES", "PL_TRAINER_NUM_NODES"].iter().any(|name| it["name"] == *name);
    for variable in spec["env"].as_array_mut().into_iter().flatten().filter(is_count) {
        if let Some(Value::String(value)) = variable.get_mut("value") {
            take("--nnodes=", value);
        }
    }
    // An option may be the word before its value.
    let mut option = String::new();
    for field in ["command", "args"] {
        for word in spec[field].as_array_mut().into_iter().flatten() {
            let Value::String(word) = word else { continue };
            take(&option, word);
            let is_option = word.starts_with("--") && !word.contains(['=', ' ']);
            option = if is_option { format!("{word}=") } else { String::new() };
        }
    }
    bounds
}
