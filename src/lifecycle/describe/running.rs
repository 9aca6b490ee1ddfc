//! The message of a running job, which says what looks wrong with it.

use super::wording;
use crate::api::TrainingJobStatus;
use crate::lifecycle::{AllowedSizes, Trainer, View, problems};
use crate::plan::{Plan, Problem};
use crate::protocol::{Finding, RestartWait, Sample, number};

/// The first of these that holds is the one shown.
enum Trouble<'a> {
    RestartingInPlace(RestartWait),
    NoPlan(&'a [Problem]),
    SidecarDown(String),
    Found(&'a Finding),
    RankExited(u32),
    NotFinite(&'a str, f64),
    Shortfall(String),
}

pub fn running(view: &View, status: &TrainingJobStatus) -> String {
    let trouble = match find(view) {
        None => return wording::running(status),
        Some(Trouble::RestartingInPlace(wait)) => return wording::restarting_in_place(wait, &view.replicas),
        Some(Trouble::NoPlan(found)) => {
            format!("it will fail when it next needs new pods: {}", problems(found))
        }
        Some(Trouble::RankExited(rank)) => format!("rank {rank} has exited and the others have not"),
        Some(Trouble::Found(finding)) => finding.message.clone(),
        Some(Trouble::NotFinite(name, value)) => format!("the {name} is {value}"),
        Some(Trouble::SidecarDown(words) | Trouble::Shortfall(words)) => words,
    };
    format!("Running, but {trouble}")
}

fn find<'a>(view: &View<'a>) -> Option<Trouble<'a>> {
    let leader = view.replica(0).map(|leader| leader.pod);
    match (leader.and_then(|leader| leader.report.as_ref()?.restart_wait), view.plan) {
        (Some(wait), _) => Some(Trouble::RestartingInPlace(wait)),
        (None, Err(found)) => Some(Trouble::NoPlan(found)),
        (None, Ok(plan)) => (wording::sidecar_down(&view.replicas).map(Trouble::SidecarDown))
            .or_else(|| of_training(leader?.sample.as_deref()?))
            .or_else(|| shortfall(view, plan).map(Trouble::Shortfall)),
    }
}

fn of_training(sample: &Sample) -> Option<Trouble<'_>> {
    let tracked = sample.series.as_ref().and_then(|series| sample.metrics.get_key_value(&series.name));
    let mut watched = sample.loss().into_iter().chain(tracked);
    match sample.exited_rank {
        _ if let Some(finding) = sample.concerns.first() => Some(Trouble::Found(finding)),
        Some(rank) => Some(Trouble::RankExited(rank)),
        None => watched.find_map(|(name, value)| {
            Some(Trouble::NotFinite(name, number(value).filter(|it| !it.is_finite())?))
        }),
    }
}

/// Why the job has fewer replicas or spares than it wants, if it has.
fn shortfall(view: &View, plan: &Plan) -> Option<String> {
    let (size, elastic) = (view.gang.size, &plan.elastic);
    let can_grow = AllowedSizes::new(view, plan).is_ok_and(|allowed| allowed.largest() > Some(size));
    let quota = view.observed.quota.and_then(|quota| quota.admitted.zip(quota.pods()));
    let holdup = view.spares.iter().find_map(|pod| match &pod.trainer {
        Trainer::Waiting(why) => why.as_deref(),
        _ => None,
    });
    let why = match quota.filter(|(_, pods)| *pods < elastic.pods() && !can_grow) {
        Some((admitted, pods)) => Some(format!(
            "its queue admitted {admitted} of {} pods, {}and `muster restart` queues it again",
            elastic.pods(),
            if pods < admitted { format!("it could use {pods}, ") } else { String::new() }
        )),
        None => holdup.map(str::to_owned).or_else(|| view.gang.spares.problem.clone()),
    };
    if size >= elastic.wanted() {
        return if elastic.spares > 0 { Some(format!("a spare is missing: {}", why?)) } else { None };
    }
    let wait = || {
        format!(
            "it grows once more pods are ready and growAfterSeconds ({}) have passed",
            elastic.grow_after_seconds
        )
    };
    // The bounds have been raised under a running gang, which is not stopped for that.
    let too_few = match elastic.least() {
        least if size < least => format!(", which is below minReplicas ({least})"),
        _ => String::new(),
    };
    Some(format!("with {size} of {} replicas{too_few}: {}", elastic.wanted(), why.unwrap_or_else(wait)))
}
