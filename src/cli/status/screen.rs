//! Draws the screen. All that comes from the job passes through `printable`.

use std::collections::BTreeMap;

use super::{advice, failures, phase_and_message, training};
use crate::cli::job::View;
use crate::cli::output::{STRONG, count, paint, printable, span, table};
use crate::cli::render::command_lines;
use crate::lifecycle::{Pod, Seconds, Trainer, seconds};
use crate::protocol::ranges;

/// A larger gang is summarised by state.
const MAX_ROWS: usize = 8;
const MAX_COMMAND: usize = 600;

pub fn draw(view: &View, now: Seconds) -> String {
    let (phase, message) = phase_and_message(view);
    let name = paint(STRONG, printable(&view.name));
    let mut lines = vec![format!("{name}  {phase}"), printable(message), String::new()];
    for (heading, fact) in training::facts(view.status(), now).into_iter().chain(overview(view, now)) {
        lines.push(paint(STRONG, format_args!("{heading:<11}")) + &printable(&fact));
    }
    if let Some((header, rows)) = replicas(&view.gang()).split_first() {
        lines.extend([String::new(), paint(STRONG, header)]);
        lines.extend_from_slice(rows);
    }
    if !view.status().failures.is_empty() {
        lines.extend([String::new(), paint(STRONG, "Failures")]);
        lines.extend(failures::in_brief(&view.status().failures, now));
    }
    let history = &view.status().history;
    if !history.is_empty() {
        lines.extend([String::new(), paint(STRONG, "Earlier runs")]);
        lines.extend(history.iter().map(|run| printable(&training::earlier_run(run, now))));
    }
    lines.extend([String::new(), paint(STRONG, "Next: ") + &printable(&advice::next(view))]);
    lines.join("\n") + "\n"
}

fn overview(view: &View, now: Seconds) -> Vec<(&'static str, String)> {
    let status = view.status();
    let mut age = span(now - view.job.creation_time);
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
    if let Some(mut command) = command(view) {
        if command.len() > MAX_COMMAND {
            command.replace_range(command.floor_char_boundary(MAX_COMMAND).., " ... (whole in -o json)");
        }
        facts.push(("Command", command));
    }
    if status.run > 0 {
        let (charged, most, free) =
            (status.restarts, view.job.controls.budget().max_restarts, status.disruptions);
        let place = format!("run {}, attempt {}", status.run, status.attempt);
        let forgiven = status.progress.forgiven.unwrap_or(0);
        let given_back = if forgiven > 0 { format!("{forgiven} given back, ") } else { String::new() };
        let charged = charged.saturating_sub(forgiven);
        facts.push(("Restarts", format!("{charged} of {most} charged, {given_back}{free} free ({place})")));
    }
    facts.extend(training::time_share(status, now).map(|share| ("Time", share)));
    if !status.avoided_nodes.is_empty() {
        facts.push(("Avoiding", status.avoided_nodes.join(", ")));
    }
    facts
}

/// Rank 0's command line, or else that of the program that starts the ranks.
pub fn command(view: &View) -> Option<String> {
    let plan = view.plan.as_ref()?;
    command_lines(plan).nth(plan.work.ranks.is_some().into())?.ok().map(|(_, line)| line)
}

/// A replica's state in a word, and what more there is to say.
pub fn state(pod: &Pod) -> (&'static str, String) {
    let rejection = if pod.exit().is_none() { pod.rejection.as_ref() } else { None };
    if let Some(note) = pod.disruption.as_ref().or(rejection) {
        return ("Disrupted", note.reason.clone());
    }
    match &pod.trainer {
        Trainer::Ended(exit) if exit.code == 0 => ("Succeeded", String::new()),
        Trainer::Ended(exit) => ("Exited", format!("code {}", exit.code)),
        _ if pod.unreachable_time.is_some() => ("Unreachable", "its node does not answer".into()),
        _ if pod.is_deleted() || pod.stopping => ("Stopping", String::new()),
        Trainer::Waiting(why) => (
            if pod.node.is_none() { "Unscheduled" } else { "Starting" },
            why.as_deref().unwrap_or_default().into(),
        ),
        Trainer::Meeting => ("Meeting", "waiting for the rest of the gang".into()),
        Trainer::Running => ("Running", String::new()),
    }
}

/// A table, header first, or nothing if there are no pods.
fn replicas(gang: &[&Pod]) -> Vec<String> {
    let described = |pod: &Pod| match state(pod) {
        (state, detail) if detail.is_empty() => state.to_owned(),
        (state, detail) => format!("{state}: {detail}"),
    };
    let node = |pod: &Pod| pod.node.as_deref().unwrap_or("-").to_owned();
    if gang.len() <= MAX_ROWS {
        let rows =
            gang.iter().map(|pod| [pod.replica.to_string(), pod.name.to_string(), node(pod), described(pod)]);
        return table(["REPLICA", "POD", "NODE", "STATE"], rows.collect());
    }
    let mut groups = BTreeMap::<_, Vec<&Pod>>::new();
    gang.iter().for_each(|pod| groups.entry(state(pod).0).or_default().push(pod));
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
    use crate::lifecycle::Job;
    use crate::plan::fixtures::planned;

    fn view(spec: &str, status: serde_json::Value, pods: impl IntoIterator<Item = Pod>) -> View {
        let job = Job {
            is_stopped_by_sweep: false,
            creation_time: 0,
            uid: String::new(),
            generation: 0,
            spec_hash: String::new(),
            restart_request: None,
            restore: None,
            controls: Default::default(),
            status: serde_json::from_value(status).unwrap(),
        };
        let pods = pods.into_iter().map(|pod| (pod.name.clone(), pod)).collect();
        View { name: "demo".into(), namespace: "team".into(), job, plan: Some(planned(spec)), pods }
    }

    /// The screen without muster's own styles. Any other escape sequence stays.
    fn plain(view: &View, now: Seconds) -> String {
        let styles = [BAD, crate::cli::output::WARNING, STRONG, FAINT].map(|style| style.to_string());
        styles.iter().fold(draw(view, now), |text, style| text.replace(style, "")).replace("\x1b[0m", "")
    }

    fn pod(replica: u32, trainer: Trainer) -> Pod {
        let (name, node) = (format!("demo-{replica}").into(), Some(format!("node{replica}").into()));
        Pod { name, replica, node, trainer, ..Pod::default() }
    }

    #[test]
    fn a_large_gang_fits_one_screen_and_its_odd_replica_stands_out() {
        let stuck = Trainer::Waiting(Some("ImagePullBackOff: no such image".into()));
        let pods = (0..1000)
            .map(|replica| pod(replica, if replica == 17 { stuck.clone() } else { Trainer::Meeting }));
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
        let stuck =
            Pod { name: evil.into(), node: Some(evil.into()), ..pod(0, Trainer::Waiting(Some(evil.into()))) };
        let spec = r#"image: "\e[2J", hyperparameters: {note: "\e[2J"}"#;
        let screen = plain(&view(spec, status, [stuck]), 0);
        assert!(screen.chars().all(|letter| letter == '\n' || (' '..='~').contains(&letter)), "{screen:?}");
        assert!(screen.contains(r"    | \u{1b}[2J"), "{screen}");
    }
}
