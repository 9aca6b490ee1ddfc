//! The message of a running job, which says what looks wrong with it.

use super::wording;
use crate::api::TrainingJobStatus;
use crate::lifecycle::{AllowedSizes, Trainer, View, problems};
use crate::plan::{Plan, Problem};
use crate::protocol::{RestartWait, Sample, number};

/// The first of these that holds is the one shown.
enum Concern<'a> {
    RestartingInPlace(RestartWait),
    NoPlan(&'a [Problem]),
    SidecarDown(String),
    RankExited(u32),
    StepOverdue(Option<u64>),
    NotFinite(&'a str, f64),
    Shortfall(String),
}

pub fn running(view: &View, status: &TrainingJobStatus) -> String {
    let concern = match find(view) {
        None => return wording::running(status),
        Some(Concern::RestartingInPlace(wait)) => return wording::restarting_in_place(wait, &view.replicas),
        Some(Concern::NoPlan(found)) => {
            format!("it will fail when it next needs new pods: {}", problems(found))
        }
        Some(Concern::RankExited(rank)) => format!("rank {rank} has exited and the others have not"),
        Some(Concern::StepOverdue(Some(step))) => format!("the next step after {step} is long overdue"),
        Some(Concern::StepOverdue(None)) => "the next step is long overdue".into(),
        Some(Concern::NotFinite(name, value)) => format!("the {name} is {value}"),
        Some(Concern::SidecarDown(words) | Concern::Shortfall(words)) => words,
    };
    format!("Running, but {concern}")
}

pub fn is_step_overdue(view: &View) -> bool {
    matches!(find(view), Some(Concern::StepOverdue(_)))
}

fn find<'a>(view: &View<'a>) -> Option<Concern<'a>> {
    let leader = view.replica(0).map(|leader| leader.pod);
    match (leader.and_then(|leader| leader.report.as_ref()?.restart_wait), view.plan) {
        (Some(wait), _) => Some(Concern::RestartingInPlace(wait)),
        (None, Err(found)) => Some(Concern::NoPlan(found)),
        (None, Ok(plan)) => (wording::sidecar_down(&view.replicas).map(Concern::SidecarDown))
            .or_else(|| of_training(leader?.sample.as_deref()?))
            .or_else(|| shortfall(view, plan).map(Concern::Shortfall)),
    }
}

fn of_training(sample: &Sample) -> Option<Concern<'_>> {
    let tracked = sample.series.as_ref().and_then(|series| sample.metrics.get_key_value(&series.name));
    let mut watched = sample.loss().into_iter().chain(tracked);
    match sample.exited_rank {
        Some(rank) => Some(Concern::RankExited(rank)),
        None if sample.is_overdue => Some(Concern::StepOverdue(sample.step)),
        None => watched.find_map(|(name, value)| {
            Some(Concern::NotFinite(name, number(value).filter(|it| !it.is_finite())?))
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
