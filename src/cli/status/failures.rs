//! A job's failures, on the status screen and with `--failures`.

use crate::cli::output::{BAD, FAINT, count, paint, printable, span};
use crate::client::{FailureView, JobView, Seconds, seconds};

/// How many lines of output the screen shows of the latest failure.
const LAST_LINES: usize = 12;

/// The latest with its last lines, and the others with the line that says what broke.
pub fn in_brief(failures: &[FailureView], now: Seconds) -> Vec<String> {
    let Some((latest, earlier)) = failures.split_last() else { return Vec::new() };
    let earlier =
        earlier.iter().flat_map(|failure| draw(failure, failure.telling_line.as_deref().as_slice(), 0, now));
    let lines: Vec<_> = latest.record.message.lines().collect();
    earlier.chain(draw(latest, &lines[lines.len().saturating_sub(LAST_LINES)..], LAST_LINES, now)).collect()
}

pub fn whole(view: &JobView, now: Seconds) -> String {
    let whole = |failure: &FailureView| {
        let record = &failure.record;
        let mut lines = draw(failure, &Vec::from_iter(record.message.lines()), usize::MAX, now);
        let facts = [("pod", &record.pod), ("remedy", &record.remedy)].into_iter();
        let facts =
            Vec::from_iter(facts.filter_map(|(name, value)| Some(format!("{name} {}", value.as_ref()?))));
        if !facts.is_empty() {
            lines.insert(1, format!("    {}", printable(&facts.join(", "))));
        }
        lines.join("\n") + "\n"
    };
    match &view.failures[..] {
        [] => format!("{} has had no failure in this run\n", printable(&view.name)),
        failures => Vec::from_iter(failures.iter().map(whole)).join("\n"),
    }
}

/// The headline, these lines of output, and the suspect with at most this many frames of its stack.
fn draw(failure: &FailureView, output: &[&str], frames: usize, now: Seconds) -> Vec<String> {
    let record = &failure.record;
    let when = seconds(&record.time).map(|time| format!("{} ago, ", span(now - time))).unwrap_or_default();
    let down = match (record.down_seconds, record.lost_seconds.zip(record.lost_steps)) {
        (_, Some((seconds, steps))) => {
            format!(", lost {} and {}", span(seconds.into()), count(steps, "step"))
        }
        (Some(down), None) => format!(", down for {}", span(down.into())),
        (None, None) => String::new(),
    };
    let cost =
        paint(FAINT, format_args!("({when}{}{down})", if record.charged { "charged" } else { "free" }));
    let reason = paint(BAD, printable(&record.reason));
    let quoted = |line: &str| format!("    {} {}", paint(FAINT, "|"), printable(line));
    let mut lines = vec![format!("  {reason}: {} {cost}", printable(&failure.headline))];
    lines.extend(output.iter().copied().map(quoted));
    if let (Some(suspicion), Some(suspect)) = (&failure.suspicion, &record.suspect) {
        lines.push(format!("    {}", printable(suspicion)));
        lines.extend(suspect.stack.lines().take(frames).map(quoted));
    }
    lines
}
