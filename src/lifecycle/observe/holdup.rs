//! What keeps a gang from starting.

use crate::lifecycle::{Trainer, View};

#[derive(Debug)]
pub struct Holdup {
    pub replica: Option<u32>,
    pub why: String,
}

/// Once the start is `slow`, even a pod that gives no reason is named.
pub fn holdup(view: &View, slow: bool) -> Option<Holdup> {
    let gang = &view.replicas;
    let waiting = gang.iter().filter_map(|pod| match &pod.trainer {
        Trainer::Waiting(why) if why.is_some() || slow => Some((pod, why.as_deref())),
        _ => None,
    });
    let Some((pod, why)) = waiting.min_by_key(|(_, why)| why.is_none()) else {
        // A gang that has run rightly waits for as long as its ranks save.
        let has_run = view.run.attempt.regroup().is_some()
            && gang.iter().any(|pod| pod.incarnation > 0 || pod.has_ranks());
        let why = if view.plan.is_ok_and(|plan| plan.work.setup.is_some()) {
            "all pods are up, and either still run spec.setup or cannot reach each other: see their logs"
        } else {
            "all pods are up, but their agents have not met: see the logs of replica 0, and any NetworkPolicy"
        };
        return (slow && !has_run).then(|| Holdup { replica: None, why: why.into() });
    };
    let (replica, name) = (pod.replica, &pod.name);
    let why = match (&pod.node, why) {
        (None, Some(why)) => format!("replica {replica} cannot be scheduled: {why}"),
        (None, None) => format!("replica {replica} is waiting for the scheduler"),
        (Some(node), Some(why)) => format!("replica {replica} on {node} cannot start: {why}"),
        (Some(node), None) if let Some(objects) = &pod.unmounted => {
            format!("replica {replica} on {node} cannot mount its volumes: check that these exist: {objects}")
        }
        (Some(node), None) => {
            format!("replica {replica} on {node} is still being set up: see `kubectl describe pod {name}`")
        }
    };
    Some(Holdup { replica: Some(replica), why })
}
