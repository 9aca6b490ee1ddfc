//! The counts of nodes that a command spells out, in its words or in its variables.

use std::sync::LazyLock;

use regex::{Captures, Regex};
use serde_json::Value;

use super::part::Part;
use crate::json::items;

/// The least and the most replicas.
pub type Bounds = (u64, u64);

const SIZE: &str = "$(MUSTER_REPLICAS)";
/// Scripts and libraries that start their own ranks read these.
const VARIABLES: [&str; 2] = ["NNODES", "PL_TRAINER_NUM_NODES"];
/// Joins a command's words into one line. No valid word holds it.
const JOINT: &str = "\0";
/// What parts two words, of a command or within a shell's string.
const GAP: &str = r"(?:[ \t\x00]|\\\n)+";

/// A launcher with its own options, or else a Python file with its arguments, which may name a launcher.
static CALL: LazyLock<Result<Regex, regex::Error>> = LazyLock::new(|| {
    let launcher = format!(r"torchrun|torch\.distributed\.(?:run|launch)|accelerate{GAP}launch|deepspeed");
    let letter = r#"(?:\$\([^)\x00]*\)|"[^"\x00]*"|'[^'\x00]*'|[^\s\x00;&|\\])"#;
    let switch =
        r"(?:-m|--(?:standalone|module|run.path|virtual.local.rank|multi.gpu|cpu|(?:no|use)[-_][a-z_-]+))\b";
    let value = format!(r#"(?:\$\([^)\x00]*\)|[\w"'/.$]){letter}*"#);
    let option = format!(r#"{switch}|--?\w[\w-]*(?:={letter}*|{GAP}{value})?|"?\${letter}+"#);
    Regex::new(&format!(r"\b(?<launcher>{launcher})(?:{GAP}(?:{option}))*|\.py\b(?:{GAP}{letter}+)*"))
});
/// An option for the nodes, with a count, a range or a variable.
static OPTION: LazyLock<Result<Regex, regex::Error>> = LazyLock::new(|| {
    let name = "--nnodes|--num[-_]machines|--num[-_]nodes";
    let value = r"(?<count>[0-9]+(?::[0-9]+)?)|\$[({]?(?<variable>\w+)";
    Regex::new(&format!(r#"(?<option>(?:{name})(?:=|{GAP})["']?)(?:{value})"#))
});

/// The bounds that the launcher is given. A range gives way to the gang's present size.
pub fn take_from_launcher(policy: &Part, spec: &mut Value) -> Option<Bounds> {
    let (call, option, mut bounds) = (CALL.as_ref().ok()?, OPTION.as_ref().ok()?, None);
    let mut take = |count: &str| {
        let (least, most) = count.split_once(':').unwrap_or((count, count));
        let Some(found) = least.parse().ok().zip(most.parse().ok()) else { return count.to_owned() };
        bounds = Some(found);
        if !count.contains(':') {
            return count.to_owned();
        }
        policy.note("", format!("the command's {count} nodes are now {SIZE}, the gang's size"));
        SIZE.to_owned()
    };
    let (line, mut variables, mut has_launcher) = (line(spec)?, Vec::new(), false);
    let rewritten = call.replace_all(&line, |call: &Captures| {
        if call.name("launcher").is_none() {
            return call[0].to_owned();
        }
        has_launcher = true;
        let own = option.replace_all(&call[0], |found: &Captures| match found.name("count") {
            Some(count) => format!("{}{}", &found["option"], take(count.as_str())),
            None => {
                variables.push(found["variable"].to_owned());
                found[0].to_owned()
            }
        });
        own.into_owned()
    });
    let mut words = rewritten.split(JOINT);
    for field in ["command", "args"] {
        for word in spec[field].as_array_mut().into_iter().flatten().filter(|word| word.is_string()) {
            *word = words.next().into();
        }
    }
    if !has_launcher {
        variables = VARIABLES.map(String::from).into();
    }
    for variable in spec["env"].as_array_mut().into_iter().flatten() {
        if variables.iter().any(|name| variable["name"] == *name)
            && let Some(Value::String(value)) = variable.get_mut("value")
        {
            *value = take(value);
        }
    }
    bounds
}

/// A count that is written as a number, whichever program reads it.
pub fn fixed(spec: &Value) -> Option<String> {
    let line = line(spec)?;
    let in_words = OPTION.as_ref().ok()?.captures_iter(&line).find(|found| found.name("count").is_some());
    in_words.map(|found| found[0].replace(JOINT, " ")).or_else(|| {
        items(&spec["env"]).find_map(|variable| {
            let (name, value) = (variable["name"].as_str()?, variable["value"].as_str()?);
            let is_number = value.starts_with(|first: char| first.is_ascii_digit());
            (is_number && VARIABLES.contains(&name)).then(|| format!("{name}={value}"))
        })
    })
}

/// There is none if a word could not be told from two. Such a job is refused later.
fn line(spec: &Value) -> Option<String> {
    let words = Vec::from_iter(items(&spec["command"]).chain(items(&spec["args"])).filter_map(Value::as_str));
    words.iter().all(|word| !word.contains(JOINT)).then(|| words.join(JOINT))
}
