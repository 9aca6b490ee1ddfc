//! The screen's lines on the training itself, and on earlier runs.

use crate::api::{ConcernType, EarlierRun, Training, TrainingJobStatus};
use crate::cli::output::span;
use crate::cli::plot::{plot, short};
use crate::client::{JobView, Seconds, seconds};
use crate::protocol::{Warmth, loss};

const BAR_WIDTH: u64 = 20;
/// What is left of 80 columns beside a heading.
const LINE_WIDTH: usize = 69;

/// Headings, each with its text.
pub fn facts(status: &TrainingJobStatus, now: Seconds) -> Vec<(&'static str, String)> {
    let Some(training) = &status.training else { return Vec::new() };
    let mut facts = Vec::new();
    if let Some(position) = position(training) {
        facts.push(("Progress", bar(training) + &position));
    }
    if let (Some(name), Some(best), [_, _, ..]) = (&training.tracked, &training.best, &training.curve[..]) {
        let best = format!("best {} at step {}", short(&best.value), best.step);
        facts.push((
            "Curve",
            format!("{}  {name}, {best}", plot(training.curve.iter().map(|point| &point.value))),
        ));
    }
    let update_time = if status.is_finished() { None } else { seconds(&training.update_time) };
    let values = training.metrics.iter().map(|(name, value)| format!("{name} {}", short(value)));
    let lines = wrapped(values.chain(update_time.map(|time| format!("({} ago)", span(now - time)))));
    if !training.metrics.is_empty() {
        facts.extend(
            lines.into_iter().enumerate().map(|(at, line)| (if at == 0 { "Metrics" } else { "" }, line)),
        );
    }
    facts.extend(training.checkpoint.as_ref().map(|checkpoint| ("Checkpoint", checkpoint.path.clone())));
    let warmth = training.standbys.as_ref().and_then(|warmth| warmth.parse().ok());
    facts.extend(warmth.map(|warmth| ("Next start", next_start(warmth).into())));
    facts
}

fn next_start(warmth: Warmth) -> &'static str {
    match warmth {
        Warmth::Ready => "warm",
        Warmth::Ended => "cold, since a standby has died",
        Warmth::NoImports => "cold, since no import is safe to do before the script's first line",
        Warmth::LowMemory => "cold, since standbys might not fit in the pods' memory",
        Warmth::NotPython => "cold, since the command is not Python",
        Warmth::Launcher => "cold, as always with this launcher or accelerator",
        Warmth::TurnedOff => "cold, since failurePolicy.warmRestart is false",
    }
}

/// Such as `step 120 of 500 (24%), 41m left`.
pub fn position(training: &Training) -> Option<String> {
    let step = training.step?;
    let mut text =
        format!("{} {step}", if training.epoch == Some(step as f64) && step > 0 { "epoch" } else { "step" });
    if let (Some(total), Some(progress)) = (training.total_steps, &training.progress) {
        text += &format!(" of {total} ({progress})");
    }
    Some(text + &training.eta.as_ref().map(|eta| format!(", {eta} left")).unwrap_or_default())
}

/// Such as `the ranks ran for 97% of 2h5m`: how much of the time since the run was admitted its ranks have run.
pub fn time_share(view: &JobView, now: Seconds) -> Option<String> {
    let end = view.end_or(now);
    let (ran, active) = (view.running_time.as_ref()?.seconds_at(end), view.active_time.seconds_at(end));
    let has_started_over = view.status.concerns.iter().any(|concern| concern.is(ConcernType::StartedOver));
    let loss = if has_started_over { ", but all steps before a restart were lost" } else { "" };
    Some(format!(
        "the ranks ran for {}% of {}{loss}",
        (ran * 100).checked_div(active)?.min(100),
        span(active)
    ))
}

pub fn earlier_run(run: &EarlierRun, now: Seconds) -> String {
    let outcome = match (run.phase, seconds(&run.completion_time)) {
        (Some(phase), Some(end)) => format!("{phase:?} {} ago", span(now - end)),
        _ => "Superseded".into(),
    };
    let took = seconds(&run.completion_time).zip(seconds(&run.start_time));
    let details = [
        took.map(|(end, start)| format!(", ran for {}", span(end - start))),
        run.step.map(|step| format!(", step {step}")),
        loss(&run.metrics).map(|(_, value)| format!(", loss {}", short(value))),
    ];
    format!("  run {}: {outcome}{}", run.run, String::from_iter(details.into_iter().flatten()))
}

fn bar(training: &Training) -> String {
    let filled = training.step.zip(training.total_steps);
    let Some(filled) =
        filled.and_then(|(step, total)| step.min(total).saturating_mul(BAR_WIDTH).checked_div(total))
    else {
        return String::new();
    };
    String::from_iter((0..BAR_WIDTH).map(|cell| if cell < filled { '█' } else { '░' })) + "  "
}

fn wrapped(items: impl Iterator<Item = String>) -> Vec<String> {
    let mut lines = Vec::<String>::new();
    for item in items {
        match lines.last_mut() {
            Some(line) if line.len() + 2 + item.len() <= LINE_WIDTH => *line += &format!("  {item}"),
            _ => lines.push(item),
        }
    }
    lines
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_training_fits_80_columns() {
        let curve =
            Vec::from_iter((1..=64).map(|step| json!({"step": step, "value": (64 - step).to_string()})));
        let metrics = json!({
            "grad_norm": "1.58612", "learning_rate": "0.000299999", "loss": "1.23449", "tokens_per_second": "91000",
        });
        let training = json!({
            "step": 1200, "totalSteps": 5000, "progress": "24%", "eta": "41m", "updateTime": "1970-01-01T00:00:10Z",
            "metrics": metrics, "tracked": "loss", "curve": curve, "best": {"step": 1180, "value": "1.2"},
        });
        let status = serde_json::from_value(json!({"training": training})).unwrap();
        let lines = facts(&status, 15).into_iter().map(|(heading, text)| format!("{heading:<11}{text}\n"));
        let expected = "\
Progress   ████░░░░░░░░░░░░░░░░  step 1200 of 5000 (24%), 41m left
Curve      ██▇▇▇▆▆▆▅▅▅▄▄▄▃▃▃▂▂▂▁▁  loss, best 1.2 at step 1180
Metrics    grad_norm 1.586  learning_rate 3e-4  loss 1.234
           tokens_per_second 91000  (5s ago)
";
        assert_eq!(String::from_iter(lines), expected);
    }
}
