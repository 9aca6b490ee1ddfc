//! The promises, checked against the truth.

use super::Verdict;
use super::cluster::Cluster;
use super::node::{Container, Gang, Node, Rank};
use crate::api::{FailureRecord, Phase, RuleAction, Stage, TrainingJobStatus};
use crate::lifecycle::{Reason, Run, failure, new_failures};
use crate::scheduling::kueue::Admission;

pub const VICTIM: &str = "a rank failed because a peer was cut off";
pub const OUTLIVED_POD: &str = "a rank outlived its pod";
pub const ORPHANS: &str = "the job named pods that nothing owns";
pub const UNREADABLE: &str = "the job said that its Workload cannot be read";
pub const REPLACED: &str = "a replacement ran beside a survivor";
pub const NEW_LEADER: &str = "a survivor ran under a new leader";
pub const FENCED: &str = "a replacement ran while the agent before it was alive";

pub const REFUSED: &str = "a job failed because its spec no longer had a plan";

pub const SPARE: &str = "a spare ran in a lost pod's place";
pub const SPARE_LEADS: &str = "a spare led the survivors";
pub const MOVED: &str = "a pod ran as another replica than before";
pub const GREW: &str = "a pod ran in a larger gang than before";
pub const HALVED: &str = "a smaller gang ran while an agent that it had left out was alive";

fn ensure(holds: bool, broken: &str) -> Verdict {
    if holds { Ok(()) } else { Err(broken.into()) }
}

fn gangs_of_run(cluster: &Cluster, run: u32) -> impl Iterator<Item = &Gang> {
    cluster.gangs.iter().filter(move |gang| gang.id.1 == run)
}

fn has_live_ranks(cluster: &Cluster) -> bool {
    cluster.gangs.iter().any(Gang::has_live_ranks)
}

/// The same, less a pod that was made again because the first had succeeded and gone before any operator saw it.
fn has_known_live_ranks(cluster: &Cluster) -> bool {
    let is_second = |gang: &Gang, at: usize| {
        gang.nodes[..at]
            .iter()
            .any(|first| first.pod.name == gang.nodes[at].pod.name && first.pod.exited_zero())
    };
    let is_live = |gang: &Gang| {
        (0..gang.nodes.len()).any(|at| gang.nodes[at].rank != Rank::Absent && !is_second(gang, at))
    };
    cluster.gangs.iter().any(is_live)
}

pub fn each_second(cluster: &mut Cluster) -> Verdict {
    let mut live = cluster.gangs.iter().filter(|gang| gang.has_live_ranks());
    let Some(gang) = live.next() else { return Ok(()) };
    ensure(live.next().is_none(), "two gangs ran at once")?;
    // Only agents with peers can refuse a pod that is made twice, as one is if it vanishes before any operator saw it.
    if gang.has_agent && gang.nodes.iter().any(|node| node.place().size > 1) {
        one_start_at_a_time(gang)?;
    }
    let admitted = cluster.counts.and_then(|counts| counts.admitted).unwrap_or(u32::MAX);
    for node in gang.nodes.iter().filter(|node| node.rank != Rank::Absent) {
        let place = node.place();
        ensure(place.size <= admitted || !cluster.spec.is_queued, "more pods were seated than admitted")?;
        let is_left_out = |other: &Node| {
            let before = other.place();
            other.container == Container::Running
                && !other.starts.is_empty()
                && before.resize_count < place.resize_count
                && before.size > place.size
                && other.assignment.is_none()
        };
        let as_spare = node.pod.spare.is_some() && place.member.incarnation > 0;
        for (state, holds) in [
            (SPARE, as_spare),
            (SPARE_LEADS, as_spare && place.member.replica == 0),
            (MOVED, node.places.iter().any(|before| before.member.replica != place.member.replica)),
            (GREW, node.places.iter().any(|before| before.size < place.size)),
            (HALVED, gang.nodes.iter().any(is_left_out)),
        ] {
            cluster.reached.extend(holds.then_some(state));
        }
    }
    let replacements =
        gang.nodes.iter().filter(|node| node.place().member.incarnation > 0 && node.rank != Rank::Absent);
    for member in replacements.map(|node| node.place().member) {
        let is_before = |node: &Node| {
            node.pod.member.is_some_and(|other| other.replica == member.replica && other < member)
        };
        cluster.reached.insert(if member.replica == 0 { NEW_LEADER } else { REPLACED });
        cluster.reached.extend(
            gang.nodes
                .iter()
                .any(|node| is_before(node) && node.container == Container::Running)
                .then_some(FENCED),
        );
    }

    let starts = |gang: &Gang| Vec::from_iter(gang.nodes.iter().flat_map(|node| node.starts.iter().copied()));
    for earlier in gangs_of_run(cluster, gang.id.1)
        .filter(|earlier| earlier.id.0 == gang.id.0 && earlier.id.2 < gang.id.2)
    {
        let showed_success = earlier.has_agent && earlier.nodes.iter().any(|node| node.pod.exited_zero());
        let was_heard = earlier.nodes.iter().all(|node| node.cut.is_empty());
        ensure(
            !(showed_success && was_heard) || cluster.may_train_again,
            "a gang that had succeeded trained again",
        )?;
        // A fault may end an attempt before any operator has heard its verdict.
        let was_ruled_out = || {
            earlier.has_verdict(RuleAction::Fail)
                || (earlier.has_verdict(RuleAction::Suspend) && cluster.job.restart_request.is_none())
        };
        ensure(cluster.hostile || cluster.resizes > 0 || !was_ruled_out(), "a job ran on after its verdict")?;
        // A start that only a lost pod knew of cannot be counted, unless it was its attempt's first.
        let earlier = starts(earlier).into_iter();
        let known = if cluster.hostile { earlier.min() } else { earlier.max() };
        ensure(starts(gang).into_iter().min() > known, "MUSTER_RESTARTS did not rise")?;
    }
    if gang.nodes.iter().any(|node| node.pod.gone && node.rank != Rank::Absent) {
        cluster.reached.insert(OUTLIVED_POD);
    }
    Ok(())
}

fn one_start_at_a_time(gang: &Gang) -> Verdict {
    let live = Vec::from_iter(gang.nodes.iter().filter(|node| node.rank != Rank::Absent));
    for (at, node) in live.iter().enumerate() {
        let place = node.place();
        ensure(
            live.iter().all(|other| other.place().resize_count == place.resize_count),
            "two halves of a gang ran at once",
        )?;
        let is_peer = |other: &&Node| {
            other.starts.last() == node.starts.last() && other.place().member.replica != place.member.replica
        };
        ensure(live[..at].iter().all(is_peer), "the ranks of two starts ran at once")?;
        let all_starts = gang.nodes.iter().flat_map(|other| other.starts.iter().zip(&other.places));
        let as_late = all_starts.filter(|(start, other)| {
            other.member.replica == place.member.replica && Some(*start) >= node.starts.last()
        });
        ensure(as_late.count() == 1, "MUSTER_RESTARTS did not rise within an attempt")?;
    }
    Ok(())
}

pub fn before_saving(cluster: &mut Cluster, new: &TrainingJobStatus) -> Verdict {
    for (state, holds) in [
        (VICTIM, cluster.gangs.iter().any(|gang| gang.has_victim)),
        (ORPHANS, new.message.contains("no job owns")),
        (UNREADABLE, new.message.contains("cannot read")),
    ] {
        cluster.reached.extend(holds.then_some(state));
    }
    let old = &cluster.job.status;
    // A pod that was made for a fixed size of one has no keys with which to meet others.
    let is_remade = new.attempt > old.attempt && new.message.contains("new pods, to resize");
    let as_spares =
        |status: &TrainingJobStatus| status.progress.seats.iter().filter_map(|seat| seat.spare).max();
    let (before, after) = (Run::from(old).gang, Run::from(new).gang);
    cluster.resizes += u32::from(
        is_remade || after.resize_count() > before.resize_count() || as_spares(new) > as_spares(old),
    );
    ensure(cluster.hostile || new.run == 1, "a run began that nobody asked for")?;
    let takes_size =
        new.progress.stage != Stage::Waiting && (new.attempt, after.size) != (old.attempt, before.size);
    ensure(
        !takes_size || cluster.spec.is_refused || cluster.spec.planned(Some(after.size)).is_ok(),
        "a gang took a size that has no plan",
    )?;
    if failure(new) == Some(Reason::InvalidSpec) && !old.is_finished() {
        cluster.reached.insert(REFUSED);
        ensure(new.progress.stage != Stage::Created, "a gang that had its pods was ended for its spec")?;
    }
    let is_eviction = |failure: &FailureRecord| failure.reason == "QueueEvicted";
    let had_quota = matches!(cluster.workload, Admission::Admitted | Admission::Evicted(_));
    ensure(had_quota || !new_failures(old, new).any(is_eviction), "a gang lost quota that it never had")?;
    // Where only the network between two pods fails, nothing can tell which of them is at fault.
    let is_plain = cluster.nodes().all(|node| node.deaf == node.cut && node.mute == node.cut);
    for node in
        cluster.nodes().filter(|node| is_plain && node.is_sound() && node.container == Container::Running)
    {
        let is_lost = |failure: &FailureRecord| {
            failure.reason == "NodeLost" && failure.node.as_deref() == node.pod.node.as_deref()
        };
        ensure(
            !new_failures(old, new).any(is_lost),
            &format!("a healthy pod was taken for lost: {}", new.message),
        )?;
    }
    if old.run != new.run {
        return Ok(());
    }
    ensure(!old.is_finished() || old.phase == new.phase, "a run left its end")?;
    let any_gang = |attempt: u32, test: fn(&Gang) -> bool| {
        gangs_of_run(cluster, new.run).any(|gang| gang.id.2 == attempt && test(gang))
    };
    let is_unfounded = |action, is_given: bool| {
        is_given && !gangs_of_run(cluster, new.run).any(|gang| gang.has_verdict(action))
    };
    ensure(!is_unfounded(RuleAction::Fail, failure(new) == Some(Reason::Diverged)), "failed by no rule")?;
    ensure(!is_unfounded(RuleAction::Suspend, new.progress.suspended_by_rule), "suspended by no rule")?;
    let is_success = new.phase == Some(Phase::Succeeded);
    ensure(!is_success || any_gang(new.attempt, |gang| gang.succeeded), "Succeeded without the verdict")?;
    let has_cause =
        cluster.hostile || any_gang(old.attempt, |gang| !gang.crashes.is_empty() || gang.had_concern);
    let goes_on = new.attempt == old.attempt && after.replacement_count() <= before.replacement_count();
    ensure(
        goes_on || has_cause || is_remade || (is_success && cluster.resizes > 0),
        &format!("pods were replaced without a cause: {}", new.message),
    )
}

/// Never more is charged than the job's own failures, and exactly those when no evidence was destroyed.
pub fn budget(cluster: &Cluster) -> Verdict {
    let status = &cluster.job.status;
    // A gang that gives up over cuts which then heal is a `ReplicaLost`: nothing shows that the network did it.
    let healed = |gang: &Gang| {
        let was_seen = |node: &Node| !node.is_sound() && node.cut.end <= cluster.now;
        gang.nodes.iter().any(was_seen)
    };
    let crashes: u32 = gangs_of_run(cluster, status.run)
        .map(|gang| gang.crashes.len() as u32 + u32::from(healed(gang) && !gang.has_victim))
        .sum();
    let hangs: u32 = gangs_of_run(cluster, status.run).map(|gang| gang.hangs.len() as u32).sum();
    let (max, failed) = (
        cluster.job.controls.budget().max_restarts,
        failure(status).is_some_and(|reason| !matches!(reason, Reason::InvalidSpec | Reason::Diverged)),
    );
    let charged = status.restarts + u32::from(failed);
    // A crash is free if a resize or a spare stops the ranks before the agents have restarted them.
    let exact = cluster.hostile || !cluster.job.is_over() || charged + cluster.resizes >= crashes;
    let holds =
        charged <= crashes + hangs && status.restarts <= max && exact && (!failed || status.restarts == max);
    ensure(
        holds,
        &format!(
            "the budget is wrong: {charged} charged for {crashes} crashes, of {max}: {}",
            status.message
        ),
    )
}

pub fn before_freeing_quota(cluster: &Cluster) -> Verdict {
    let has_quota = matches!(cluster.workload, Admission::Admitted | Admission::Evicted(_));
    ensure(!has_quota || !has_known_live_ranks(cluster), "quota was freed under a running rank")
}

pub fn before_releasing(cluster: &Cluster) -> Verdict {
    let status = &cluster.job.status;
    let has_ended = status.is_finished() || status.phase == Some(Phase::Suspended);
    ensure(!has_ended || !has_known_live_ranks(cluster), "a reservation was released under a running rank")
}

/// After a pass that met no fault.
pub fn after_a_pass(cluster: &Cluster) -> Verdict {
    let status = &cluster.job.status;
    let has_gang = status.progress.stage != Stage::Waiting && !status.is_finished();
    ensure(!has_gang || !matches!(cluster.workload, Admission::Evicted(_)), "an eviction was ignored")
}

pub fn at_rest(cluster: &Cluster) -> Verdict {
    let status = &cluster.job.status;
    let is_idle =
        status.progress.held.is_empty() && cluster.workload == Admission::Absent && !has_live_ranks(cluster);
    let explained = match status.phase {
        Some(Phase::Succeeded | Phase::Failed) => is_idle,
        Some(Phase::Suspended) => {
            is_idle && (cluster.job.controls.suspend || status.progress.suspended_by_rule)
        }
        _ => {
            cluster.quota == 0 && status.progress.stage == Stage::Creating && status.message.contains("quota")
        }
    };
    ensure(explained, &format!("stuck for no stated reason: {status:#?}"))
}
