//! What one of the model's operators knows: its watches, which lag, and what it hears from the agents.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Sabotage;
use super::cluster::Cluster;
use super::node::Container;
use crate::lifecycle::Pod;

#[derive(Default)]
pub struct Cache {
    /// How far its watches have come. It has none on pods until it has listed them.
    pub job_version: usize,
    /// Whether they have stopped, until its next read from the API server.
    pub is_stalled: bool,
    job_uid: String,
    pod_events: Option<usize>,
    pub pods: BTreeMap<Box<str>, Arc<Pod>>,
}

impl Cache {
    pub fn restarted(cluster: &Cluster) -> Self {
        Self { job_version: cluster.versions.len() - 1, ..Self::default() }
    }

    pub fn watch(&mut self, cluster: &mut Cluster, lag: usize) {
        if self.is_stalled {
            return;
        }
        if cluster.sabotage != Some(Sabotage::TrustsLabels) {
            // The operator looks a vanished pod up by its name, and puts its label back.
            cluster.nodes_mut().for_each(|node| node.has_label = true);
            cluster.publish_pods();
        }
        self.job_version = self.job_version.max((cluster.versions.len() - 1).saturating_sub(lag / 2));
        let events = &cluster.pod_events;
        // A backup is restored to a cluster whose operator starts afresh.
        let is_restored = std::mem::replace(&mut self.job_uid, cluster.job.uid.clone()) != cluster.job.uid;
        let (Some(from), false) = (self.pod_events, is_restored) else {
            let listed = cluster.nodes().filter(|node| node.has_label && !node.pod.gone);
            self.pods = listed.map(|node| (node.pod.uid.clone(), Arc::new(node.pod.clone()))).collect();
            self.pod_events = Some(events.len());
            return;
        };
        let to = from.max(events.len().saturating_sub(lag * 3));
        for pod in &events[from..to] {
            let mut pod = Pod::clone(pod);
            if pod.gone
                && cluster.nodes().any(|node| node.pod.uid == pod.uid && node.has_label && !node.pod.gone)
            {
                continue;
            }
            if let Some(old) = self.pods.get(&pod.uid) {
                pod.report = pod.report.or(old.report.clone());
                pod.answers = old.answers;
                if cluster.sabotage != Some(Sabotage::ForgetsABegunGracePeriod) {
                    pod.deletion_time = pod.deletion_time.max(old.deletion_time);
                }
            }
            self.pods.insert(pod.uid.clone(), Arc::new(pod));
        }
        self.pod_events = Some(to);
    }

    /// Asks the agents for their reports, and has them wait for a replacement. Returns whether a report is new.
    pub fn call_agents(&mut self, cluster: &mut Cluster) -> bool {
        let (now, is_open) = (cluster.now, cluster.port_is_open);
        let is_replacing = cluster.job.status.progress.replacing_time.is_some();
        let mut is_new = false;
        for node in cluster.nodes() {
            let answers = is_open && node.container == Container::Running && !node.cut.contains(&now);
            if let Some(pod) = self.pods.get_mut(&node.pod.uid).filter(|pod| pod.answers != answers) {
                Arc::make_mut(pod).answers = answers;
                is_new |= cluster.job.status.progress.seated_time.is_some();
            }
        }
        for gang in cluster.gangs.iter_mut().filter(|_| is_open) {
            let mut asks_members = true;
            gang.nodes
                .iter()
                .filter(|node| node.pod.replica() == Some(0) && node.container == Container::Running)
                .for_each(|leader| {
                    asks_members = leader.cut.contains(&now)
                        || leader.agent.as_ref().is_some_and(|agent| {
                            !agent.report().silent.is_empty() || agent.report().pause.is_some()
                        });
                });
            for node in gang
                .nodes
                .iter_mut()
                .filter(|node| node.container == Container::Running && !node.cut.contains(&now))
            {
                let Some((pod, agent)) = self.pods.get_mut(&node.pod.uid).zip(node.agent.as_mut()) else {
                    continue;
                };
                agent.was_polled = true;
                if is_replacing {
                    agent.keep_waiting();
                }
                if (pod.replica() == Some(0) || asks_members)
                    && pod.report.as_deref() != Some(&agent.report())
                {
                    Arc::make_mut(pod).report = Some(Box::new(agent.report()));
                    is_new = true;
                }
            }
        }
        is_new
    }
}
