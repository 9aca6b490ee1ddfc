//! Draws the screen. All that comes from the job passes through `printable`.

use std::collections::BTreeMap;

use super::{failures, training};
use crate::cli::output::{self, STRONG, WARNING, count, paint, printable, span, table};
use crate::client::{JobView, PodView, Restarts, Seconds, seconds};
use crate::protocol::ranges;

/// A larger gang is summarised by state.
const MAX_ROWS: usize = 8;
const MAX_COMMAND: usize = 600;

pub fn draw(view: &JobView, now: Seconds) -> String {
    let (name, phase) = (paint(STRONG, printable(&view.name)), output::phase(view.phase));
    let mut lines = vec![format!("{name}  {phase}"), printable(&view.message), String::new()];
    for (heading, fact) in training::facts(&view.status, now).into_iter().chain(overview(view, now)) {
        lines.push(paint(STRONG, format_args!("{heading:<11}")) + &printable(&fact));
    }
    if let Some((header, rows)) = replicas(&view.replicas).split_first() {
        lines.extend([String::new(), paint(STRONG, header)]);
        lines.extend_from_slice(rows);
    }
    if !view.status.concerns.is_empty() {
        lines.extend([String::new(), paint(STRONG, "Concerns")]);
        lines.extend(view.status.concerns.iter().map(|concern| {
            let since = seconds(&concern.since).map(|since| format!(" (since {} ago)", span(now - since)));
            let kind = paint(WARNING, printable(&concern.kind));
            format!("  {kind}: {}{}", printable(&concern.message), since.unwrap_or_default())
        }));
    }
    if !view.failures.is_empty() {
        lines.extend([String::new(), paint(STRONG, "Failures")]);
        lines.extend(failures::in_brief(&view.failures, now));
    }
    let history = &view.status.history;
    if !history.is_empty() {
        lines.extend([String::new(), paint(STRONG, "Earlier runs")]);
        lines.extend(history.iter().map(|run| printable(&training::earlier_run(run, now))));
    }
    lines.extend([String::new(), paint(STRONG, "Next: ") + &printable(&view.next)]);
    lines.join("\n") + "\n"
}

fn overview(view: &JobView, now: Seconds) -> Vec<(&'static str, String)> {
    let status = &view.status;
    let mut age = span(now - seconds(&view.creation_time).unwrap_or_default());
    match (seconds(&status.start_time), seconds(&status.completion_time)) {
        (Some(start), Some(end)) => {
            age += &format!(", ran for {}, ended {} ago", span(end - start), span(now - end))
        }
        (Some(start), None) => age += &format!(", started {} ago", span(now - start)),
        _ => {}
    }
    let mut facts = vec![("Namespace", view.namespace.clone()), ("Age", age)];
    if let Some(plan) = &view.plan {
        let mut gang = vec![count(plan.replicas, "replica"), count(plan.processes, "process")];
        gang.extend(status.accelerator.clone());
        facts.push(("Gang", format!("{} ({})", gang.join(", "), plan.launcher)));
        if plan.elastic.is_given {
            facts.push(("Sizes", ranges(&plan.elastic.sizes)));
        }
        facts.extend(status.spares.as_ref().map(|spares| ("Spares", format!("{spares} ready"))));
        facts.push(("Image", plan.container.image.clone()));
    }
    if let Some(mut command) = view.command.clone() {
        if command.len() > MAX_COMMAND {
            command.replace_range(command.floor_char_boundary(MAX_COMMAND).., " ... (whole in -o json)");
        }
        facts.push(("Command", command));
    }
    if status.run > 0 {
        let Restarts { charged, max, given_back, free } = view.restarts;
        let place = format!("run {}, attempt {}", status.run, status.attempt);
        let given_back = if given_back > 0 { format!("{given_back} given back, ") } else { String::new() };
        facts.push(("Restarts", format!("{charged} of {max} charged, {given_back}{free} free ({place})")));
    }
    facts.extend(training::time_share(view, now).map(|share| ("Time", share)));
    if !status.avoided_nodes.is_empty() {
        facts.push(("Avoiding", status.avoided_nodes.join(", ")));
    }
    facts
}

/// A table, header first, or nothing if there are no pods.
fn replicas(gang: &[PodView]) -> Vec<String> {
    let described = |pod: &PodView| match &*pod.detail {
        "" => pod.state.to_string(),
        detail => format!("{}: {detail}", pod.state),
    };
    let node = |pod: &PodView| pod.node.as_deref().unwrap_or("-").to_owned();
    if gang.len() <= MAX_ROWS {
        let rows =
            gang.iter().map(|pod| [pod.replica.to_string(), pod.name.to_string(), node(pod), described(pod)]);
        return table(["REPLICA", "POD", "NODE", "STATE"], rows.collect());
    }
    let mut groups = BTreeMap::<_, Vec<&PodView>>::new();
    gang.iter().for_each(|pod| groups.entry(pod.state).or_default().push(pod));
    let rows = groups.into_values().filter_map(|pods| {
        let mut nodes: Vec<_> = pods.iter().map(|pod| node(pod)).collect();
        nodes.sort();
        nodes.dedup();
        let nodes = if nodes.len() > 2 { count(nodes.len(), "node") } else { nodes.join(",") };
        Some([
            pods.len().to_string(),
            ranges(&Vec::from_iter(pods.iter().map(|pod| pod.replica))),
            nodes,
            described(pods.first()?),
        ])
    });
    table(["COUNT", "REPLICAS", "NODES", "STATE"], rows.collect())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::cli::output::{BAD, FAINT};
    use crate::client::fixtures::{pod, view, waiting_pod};

    /// The screen without muster's own styles. Any other escape sequence stays.
    fn plain(view: &JobView, now: Seconds) -> String {
        let styles = [BAD, WARNING, STRONG, FAINT].map(|style| style.to_string());
        styles.iter().fold(draw(view, now), |text, style| text.replace(style, "")).replace("\x1b[0m", "")
    }

    #[test]
    fn a_large_gang_fits_one_screen_and_its_odd_replica_stands_out() {
        let pods = (0..1000).map(|replica| match replica {
            17 => waiting_pod(replica, "ImagePullBackOff", "no such image"),
            _ => pod(replica, json!({})),
        });
        let status =
            json!({"phase": "Starting", "message": "replica 17 cannot start", "run": 1, "attempt": 1});
        let expected = "\
demo  Starting
replica 17 cannot start

Namespace  team
Age        1m30s
Gang       1000 replicas, 1000 processes (PerDevice)
Image      train:1
Command    python train.py --lr 0.1
Restarts   0 of 3 charged, 0 free (run 1, attempt 1)

COUNT  REPLICAS     NODES      STATE
999    0-16,18-999  999 nodes  Meeting: waiting for the rest of the gang
1      17           node17     Starting: ImagePullBackOff: no such image

Next: Check the image's name, and spec.podTemplate.spec.imagePullSecrets.
";
        assert_eq!(plain(&view("replicas: 1000, hyperparameters: {lr: 0.1}", status, pods), 90), expected);
    }

    #[test]
    fn no_text_of_the_jobs_reaches_the_terminal_as_a_command() {
        let evil = "\u{1b}[2J\u{1b}]0;x\u{7}\r\u{9b}\u{202e}";
        let failure = json!({"reason": evil, "charged": true, "replica": 0, "node": evil, "message": evil});
        let status =
            json!({"phase": "Restarting", "message": evil, "accelerator": evil, "failures": [failure]});
        let mut stuck = waiting_pod(0, evil, evil);
        (stuck["metadata"]["name"], stuck["spec"]["nodeName"]) = (json!(evil), json!(evil));
        let spec = r#"image: "\e[2J", hyperparameters: {note: "\e[2J"}"#;
        let screen = plain(&view(spec, status, [stuck]), 0);
        assert!(screen.chars().all(|letter| letter == '\n' || (' '..='~').contains(&letter)), "{screen:?}");
        assert!(screen.contains(r"    | \u{1b}[2J"), "{screen}");
    }
}
