//! What the world and the user do to a job.

use super::cluster::Cluster;
use super::node::{Container, note};
use crate::api::Stage;
use crate::lifecycle::{Exit, NEVER};
use crate::scheduling::kueue::Admission;

/// Something that is not the job's fault.
pub fn strike(cluster: &mut Cluster) {
    if cluster.is_elastic {
        resize(cluster);
    }
    if !cluster.hostile {
        // An upgrade that spells the spec's hash otherwise.
        if cluster.rng.u8(..30) == 0 && cluster.job.status.phase.is_some() && !cluster.is_elastic {
            cluster.edit_job(|job| job.spec_hash.push('+'));
        }
        return;
    }
    match cluster.rng.u8(..if cluster.is_partitioned { 50 } else { 160 }) {
        0..12 if cluster.is_partitioned => blip(cluster),
        0..32 => strike_pod(cluster),
        32..40 if cluster.workload == Admission::Admitted => {
            cluster.set_workload(Admission::Evicted(String::new()))
        }
        40..46 => cluster.workload_is_readable ^= true,
        46..50 => {
            cluster.spec.is_queued = false;
            cluster.edit_job(|_| {});
        }
        // An upgrade brings a check that the spec fails, or a rollback takes that away.
        51 => {
            cluster.spec.is_refused ^= true;
            cluster.edit_job(|_| {});
        }
        // A backup is restored: the job has a new UID, and its pods have no owner.
        50 if cluster.workload == Admission::Absent => {
            cluster.may_train_again = true;
            cluster.edit_job(|job| job.uid.push('+'));
            cluster.nodes_mut().for_each(|node| node.pod.job_uid = "".into());
        }
        _ => {}
    }
    cluster.publish_pods();
}

/// The user asks for other sizes, or the cluster fills up.
fn resize(cluster: &mut Cluster) {
    match cluster.rng.u8(..16) {
        0..3 => {
            cluster.spec.resize(&mut cluster.rng);
            cluster.edit_job(|job| job.generation += 1);
        }
        3..6 => cluster.full_until = cluster.now + [0, 10, 60, 300][cluster.rng.usize(..4)],
        _ => {}
    }
}

/// A break that is just long enough for an agent to dial again.
fn blip(cluster: &mut Cluster) {
    let now = cluster.now;
    let nodes = cluster.gangs.iter_mut().flat_map(|gang| &mut gang.nodes);
    let running = nodes
        .filter(|node| node.container == Container::Running && node.cut.is_empty() && node.deaf.end < now);
    if let Some(node) = cluster.rng.choice(Vec::from_iter(running)) {
        node.deaf = now..now + 6;
    }
}

fn strike_pod(cluster: &mut Cluster) {
    let (now, plan) = (cluster.now, cluster.spec.plan(None));
    let can_fence = plan.agent && (plan.replicas > 1 || cluster.is_elastic);
    let (fault, cut_end) =
        (cluster.rng.u8(..12), [now + 20, now + 55, now + 100, now + 400, NEVER][cluster.rng.usize(..5)]);
    // A gang of which every node is cut off from the control plane alone is past what muster can fence.
    let may_keep_peers = cluster.nodes().all(|node| node.cut == node.mute || node.cut.is_empty());
    let fault = if cluster.is_partitioned && may_keep_peers && cluster.rng.bool() { 11 } else { fault };
    // If no saved status and no other pod shows that a pod was made, nothing could wait for it once it has vanished.
    let has_peers = can_fence
        && cluster
            .gangs
            .last()
            .is_some_and(|gang| gang.nodes.iter().filter(|node| !node.pod.is_deleted()).count() > 1);
    let leaves_a_trace = cluster.job.status.progress.stage != Stage::Creating || has_peers;
    let direction = cluster.rng.u8(..3);
    let nodes = cluster.gangs.iter_mut().flat_map(|gang| &mut gang.nodes);
    let Some(node) =
        cluster.rng.choice(nodes.filter(|node| !node.pod.gone && node.has_label).collect::<Vec<_>>())
    else {
        return;
    };
    // A gang of one has no lease.
    let can_fence = can_fence && !node.may_run_alone();
    // Whoever force-deletes a pod vouches that its kubelet has heard, or that its node is dead.
    let is_healthy = node.is_sound() && !node.pod.job_uid.is_empty();
    let may_force = is_healthy && (leaves_a_trace || node.container == Container::Unstarted);
    match fault {
        _ if may_force && node.pod.deletion_time.is_some() => node.force_delete(now),
        1 if is_healthy && node.pod.node.is_some() => node.pod.departure = Some("taint".into()),
        0 | 1 => node.delete(now),
        2 => {
            node.pod.disruption = note("PreemptionByScheduler");
            node.delete(now);
        }
        3 if may_force => node.force_delete(now),
        4 if node.container == Container::Unstarted && node.pod.node.is_some() => node.refuse(),
        5 if !node.pod.job_uid.is_empty() => node.has_label = false,
        // Only an agent that misses its peers stops by itself. Other trainers on a lost node are dead.
        6..9 if is_healthy && node.pod.node.is_some() => {
            let dies = fault == 6 || !can_fence;
            node.cut = now..if dies { NEVER } else { cut_end };
            (node.deaf, node.mute) = (node.cut.clone(), node.cut.clone());
            if dies {
                node.exit(Exit::default());
            }
        }
        // Between pods alone, in one direction or both.
        9 | 10 if is_healthy && can_fence && node.container == Container::Running => {
            if direction != 0 {
                node.deaf = now..cut_end;
            }
            if direction != 1 {
                node.mute = now..cut_end;
            }
        }
        // The node gets its peers back long before its kubelet hears that the pod has been replaced.
        11 if is_healthy && can_fence && may_keep_peers && node.container == Container::Running => {
            node.cut = now..now + 390;
            node.deaf = now..cut_end.min(now + 100);
            node.mute = node.deaf.clone();
        }
        _ => {}
    }
}

/// The user edits the job, at any moment.
pub fn edit(cluster: &mut Cluster) {
    let edit = cluster.rng.u8(..150);
    if !cluster.hostile || cluster.is_partitioned || edit > 4 {
        return;
    }
    cluster.may_train_again |= edit == 1;
    if edit == 2 {
        cluster.quota = usize::MAX;
    }
    cluster.edit_job(|job| {
        job.generation += 1;
        match edit {
            0 => job.spec_hash = job.generation.to_string(),
            1 => job.restart_request = Some(job.generation.to_string()),
            _ => job.controls.suspend = edit == 3 && !job.controls.suspend,
        }
    });
}
