//! `status.concerns`: what the leader has found, what the last failure showed, and a missing image.

use itertools::Itertools;

use super::{training, wording};
use crate::api::ConcernType::{self, *};
use crate::api::{Concern, FailureRecord, Phase, TrainingJobStatus};
use crate::lifecycle::observe::missing_image;
use crate::lifecycle::{MAX_COUNT, Remedy, Seconds, View, line, seconds, time};
use crate::protocol::Finding;

/// For how long a failure's concern stays once the ranks run again. A restart in place is over in a moment.
const LINGER_SECONDS: Seconds = 60;

/// `status` is the new one, still with the concerns from before.
pub fn concerns(view: &View, status: &TrainingJobStatus) -> Vec<Concern> {
    let sample = training::latest_sample(view);
    let findings = sample.into_iter().flat_map(|sample| &sample.concerns);
    let findings =
        findings.filter(|finding| finding.kind.is_lasting() || status.phase == Some(Phase::Running));
    let node = |finding: &Finding| view.replica(finding.replica?)?.node.as_deref().map(str::to_owned);
    let found = findings.map(|finding| Concern { node: node(finding), ..of_finding(finding) });
    let has_new_steps = sample.is_some_and(|sample| !sample.is_empty() && !sample.is_cut);
    let kept = status.concerns.iter().filter(|old| outlives_its_start(old, has_new_steps)).cloned();
    let failed =
        status.failures.last().filter(|failure| is_current(view, status, failure)).and_then(of_failure);
    found.chain(kept).chain(failed).chain(of_image(view, status)).unique_by(|it| it.kind.clone()).collect()
}

/// Whether a concern stays though the present pods do not report it. Steps that were lost stay lost.
pub fn outlives_its_start(concern: &Concern, has_new_steps: bool) -> bool {
    concern.is(StartedOver) || (!has_new_steps && (concern.is(Diverged) || concern.is(Disconnected)))
}

pub fn of_finding(Finding { kind, since, rank, message, .. }: &Finding) -> Concern {
    Concern { rank: rank.map(|rank| rank.min(MAX_COUNT)), ..concern(*kind, Some(*since), message) }
}

pub fn of_failure(failure: &FailureRecord) -> Option<Concern> {
    let kind = *ConcernType::ALL.iter().find(|kind| Some(kind.to_string()) == failure.concern)?;
    let (rank, node) = match &failure.suspect {
        Some(suspect) if failure.replica.is_none() => (suspect.rank, suspect.node.clone()),
        _ => (failure.rank, failure.node.clone()),
    };
    Some(Concern { rank, node, ..concern(kind, seconds(&failure.time), &wording::summary(failure)) })
}

/// Whether the ranks are still down because of this failure, or have only just recovered.
fn is_current(view: &View, status: &TrainingJobStatus, failure: &FailureRecord) -> bool {
    let (run, down) = (view.run, failure.down_seconds.map(Seconds::from));
    let is_down = run.is_suspended_by_rule || (down.is_none() && run.ledger.down_since.is_some());
    match status.phase {
        Some(Phase::Succeeded) => false,
        Some(Phase::Failed) => failure.remedy == Remedy::None.name(),
        _ => {
            is_down
                || seconds(&failure.time)
                    .zip(down)
                    .is_some_and(|(at, down)| !view.has_come(at + down + LINGER_SECONDS))
        }
    }
}

fn of_image(view: &View, status: &TrainingJobStatus) -> Option<Concern> {
    let (pod, missing) = missing_image::find(view).filter(|_| !status.is_finished())?;
    let what = format!("the image of replica {} is not found", pod.replica);
    let what = if missing.is_invalid { "the image's name is not valid" } else { &what };
    Some(Concern {
        node: pod.node.as_deref().map(str::to_owned),
        ..concern(ImageMissing, pod.scheduled_time, what)
    })
}

fn concern(kind: ConcernType, since: Option<Seconds>, what: &str) -> Concern {
    let what = line(what);
    let what = what[..what.floor_char_boundary(600)].trim_end_matches('.');
    Concern {
        kind: kind.to_string(),
        since: since.and_then(time),
        message: format!("{what}. {}", advice(kind)),
        rank: None,
        node: None,
    }
}

fn advice(kind: ConcernType) -> &'static str {
    match kind {
        NoProgress => "`muster stacks` shows where each rank is.",
        Hung => "Look at those lines for a lock, or for a collective that not every rank calls.",
        Idle => "`muster suspend` frees the devices.",
        Diverged => "Lower the learning rate, or go back to an earlier checkpoint.",
        StartedOver => "Save checkpoints to a volume, and load the latest at the start.",
        Disconnected => "Have the program join one process group; in Lightning, set `num_nodes`.",
        ProgramError => "Mend the program, and submit it again.",
        HardwareError => "Tell the cluster's admin about that node.",
        DiskFull => "Delete files there, or make the volume larger.",
        ImageMissing => "Check the image's name, and that it has been pushed.",
    }
}
