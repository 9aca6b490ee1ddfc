//! Tells when a pod waits for an image of the job's that does not exist, and when to stop waiting for that.

use std::time::Duration;

use super::blame::Blame;
use super::image_platform;
use crate::api::{ConcernType, RuleAction};
use crate::lifecycle::{Reason, Replica, Seconds, Trainer, View};
use crate::protocol::{Charge, Evidence};

/// How registries say so.
const NOT_FOUND: [&str; 4] = ["not found", "manifest unknown", "name unknown", "does not exist"];

pub struct Missing<'a> {
    /// Whether no image could have that name.
    pub is_invalid: bool,
    why: &'a str,
}

pub fn find<'a>(view: &View<'a>) -> Option<(Replica<'a>, Missing<'a>)> {
    // An older kubelet does not say why it backs off.
    let was_missing = view.job.status.concerns.iter().any(|concern| concern.is(ConcernType::ImageMissing));
    view.replicas.iter().find_map(|replica| {
        let pod = replica.pod;
        let Trainer::Waiting(Some(why)) = &pod.trainer else { return None };
        let (reason, _) = why.split_once(':')?;
        let is_missing = match reason {
            "InvalidImageName" | "ErrImageNeverPull" => true,
            "ImagePullBackOff" if was_missing => true,
            "ErrImagePull" | "ImagePullBackOff" => NOT_FOUND.iter().any(|words| why.contains(words)),
            _ => false,
        };
        let is_the_jobs =
            !image_platform::names_agent_image(pod, why) && image_platform::mismatch(pod).is_none();
        (is_missing && is_the_jobs)
            .then_some((*replica, Missing { is_invalid: reason == "InvalidImageName", why }))
    })
}

/// The failure that a missing image has become, if it has. `has_timed_out` says whether the start's time is up.
pub fn blame(view: &View, has_timed_out: bool) -> Option<Blame> {
    let (pod, Missing { is_invalid, why }) = find(view)?;
    let (policy, since) = (view.job.controls.budget(), pod.scheduled_time?);
    let has_passed = |time: Duration| view.has_come(since + time.as_secs() as Seconds);
    let ruled = policy.actions(ConcernType::ImageMissing).into_iter().find(|(after, _)| has_passed(*after));
    let action = match ruled.map(|(_, action)| action) {
        Some(action) if action != RuleAction::Report => action,
        // An image that has worked before may be back in a while.
        _ if view.run.ledger.first_start.is_none() && (is_invalid || has_timed_out) => RuleAction::Fail,
        _ if has_timed_out => RuleAction::Restart,
        _ => return None,
    };
    let is_elsewhere = view.replicas.iter().any(|other| !matches!(other.trainer, Trainer::Waiting(_)));
    let evidence = Evidence { node_at_fault: (!is_elsewhere).then_some(false), ..Evidence::default() };
    Some(Blame {
        replica: Some(pod.replica),
        concern: Some(ConcernType::ImageMissing),
        action: Some(action),
        evidence,
        ..Blame::of_gang(Reason::ImageMissing, Charge::Charged.after(Some(action)), why.into())
    })
}
