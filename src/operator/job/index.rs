//! A summary of each of muster's pods, by job.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;

use super::Key;
use crate::lifecycle::{Pod, Trainer};
use crate::operator::watch::Listing;
use crate::stored::{StoredPod, version};

/// A deleted pod stays, marked as gone, until a reconcile has seen it: its last state may hold the only cause.
#[derive(Default)]
pub struct Index {
    /// Pods by UID.
    jobs: HashMap<Key, HashMap<Box<str>, Entry>>,
    /// The latest deletion that the watch has shown, by namespace.
    deletions: HashMap<Option<String>, u128>,
}

struct Entry {
    pod: Arc<Pod>,
    version: u128,
    /// The leader's address that it has been sent since it last changed.
    introduced: Option<IpAddr>,
    /// Whether it must be looked up by name before a decision, since its labels may have been edited.
    unverified: bool,
}

/// Whether a pod that has left a watch or a list may only have lost its label, and that would matter.
fn may_remain(pod: &Pod) -> bool {
    pod.deletion_time.is_none() || pod.is_unconfirmed()
}

/// Whether its agent answers calls, or soon will.
pub fn is_listening(pod: &Pod) -> bool {
    pod.address.is_some() && !pod.has_ended()
}

impl Index {
    pub fn pods(&self, job: &Key) -> Vec<Arc<Pod>> {
        self.jobs.get(job).into_iter().flat_map(HashMap::values).map(|entry| entry.pod.clone()).collect()
    }

    /// The job's pods that must be looked up before a decision.
    pub fn unverified(&self, job: &Key) -> Vec<Arc<Pod>> {
        let entries = self.jobs.get(job).into_iter().flat_map(HashMap::values);
        entries.filter(|entry| entry.unverified).map(|entry| entry.pod.clone()).collect()
    }

    /// Notes that a pod was looked up. If it has changed since, its new state may need a look-up of its own.
    pub fn mark_verified(&mut self, job: &Key, pod: &Arc<Pod>, exists: bool) {
        let Some(entry) = self.jobs.get_mut(job).and_then(|pods| pods.get_mut(&pod.uid)) else { return };
        if !exists {
            Arc::make_mut(&mut entry.pod).gone = true;
        }
        if !exists || Arc::ptr_eq(&entry.pod, pod) {
            entry.unverified = false;
        }
    }

    /// Takes in the answer to one of our own requests, so that the next reconcile need not wait for the watch.
    pub fn record_answer(&mut self, stored: &StoredPod) {
        let latest = self.deletions.get(&stored.metadata.namespace);
        // If the watch is already past this state, the pod may have come and gone, and would now stay for ever.
        // A mislabelled pod cannot stay so, since it is looked up, and the watch may never show it.
        if latest < Some(&version(&stored.metadata)) || stored.is_mislabelled() {
            self.update(stored);
        }
    }

    /// Takes in a state, unless a later one is known. Returns the pod's job if anything that matters has changed.
    pub fn update(&mut self, stored: &StoredPod) -> Option<Key> {
        self.put(stored, false)
    }

    pub fn delete(&mut self, stored: &StoredPod) -> Option<Key> {
        self.deletions.insert(stored.metadata.namespace.clone(), version(&stored.metadata));
        self.put(stored, true)
    }

    fn put(&mut self, stored: &StoredPod, gone: bool) -> Option<Key> {
        let job = Key::new(stored.job()?).within(stored.metadata.namespace.as_deref()?);
        let mut pod = Pod { gone, ..stored.summary()? };
        let version = version(&stored.metadata);
        let unverified = |pod: &Pod| if gone { may_remain(pod) } else { stored.is_mislabelled() };
        let pods = self.jobs.entry(job.clone()).or_default();
        let Some(old) = pods.get_mut(&pod.uid) else {
            let entry = Entry { unverified: unverified(&pod), introduced: None, version, pod: Arc::new(pod) };
            pods.insert(entry.pod.uid.clone(), entry);
            return Some(job);
        };
        // A force-deletion makes the time earlier, but the trainer keeps the grace period that had begun.
        pod.deletion_time = pod.deletion_time.max(old.pod.deletion_time);
        // A deletion can have the version of the last change. Any other repeat must keep its entry, or a
        // mislabelled pod would need looking up again each time that it was looked up.
        if (version, gone) <= (old.version, old.pod.gone) {
            if old.pod.deletion_time == pod.deletion_time {
                return None;
            }
            Arc::make_mut(&mut old.pod).deletion_time = pod.deletion_time;
            return Some(job);
        }
        pod.report = pod.report.or_else(|| old.pod.report.clone());
        pod.answers = old.pod.answers;
        pod.sample = pod.sample.or_else(|| old.pod.sample.clone());
        let unverified = unverified(&pod);
        let changed = unverified || *old.pod != pod;
        let introduced = if changed { None } else { old.introduced };
        *old = Entry { pod: Arc::new(pod), version, introduced, unverified };
        changed.then_some(job)
    }

    /// Marks as gone the pods that a list of the `covered` jobs lacks, and returns the job of each.
    pub fn mark_unlisted(&mut self, listing: &Listing, covered: impl Fn(&Key) -> bool) -> Vec<Key> {
        let mut changed = Vec::new();
        for (job, pods) in self.jobs.iter_mut().filter(|(job, _)| covered(job)) {
            for entry in pods.values_mut() {
                if !entry.pod.gone && listing.lacks(&entry.pod.uid, entry.version) {
                    Arc::make_mut(&mut entry.pod).gone = true;
                    entry.version = listing.version.parse().unwrap_or(0);
                    entry.unverified = may_remain(&entry.pod);
                    changed.push(job.clone());
                }
            }
        }
        changed
    }

    pub fn forget_gone(&mut self, job: &Key, seen: impl Fn(&Arc<Pod>) -> bool) {
        let Some(pods) = self.jobs.get_mut(job) else { return };
        pods.retain(|_, entry| !(entry.pod.gone && seen(&entry.pod)));
        if pods.is_empty() {
            self.jobs.remove(job);
        }
    }

    pub fn jobs_on(&self, node: &str) -> Vec<Key> {
        let is_there = |entry: &Entry| entry.pod.node.as_deref() == Some(node);
        self.jobs.iter().filter(|(_, pods)| pods.values().any(is_there)).map(|(job, _)| job.clone()).collect()
    }

    /// The leaders whose agents may have a report.
    pub fn leaders(&self) -> Vec<(Key, Arc<Pod>)> {
        let pods = self.jobs.iter().flat_map(|(job, pods)| pods.values().map(move |entry| (job, &entry.pod)));
        let running = pods.filter(|(_, pod)| {
            pod.replica() == Some(0)
                && is_listening(pod)
                && (pod.trainer == Trainer::Running || pod.is_replacement() || pod.resize_count > 0)
        });
        running.map(|(job, pod)| (job.clone(), pod.clone())).collect()
    }

    /// The members that may be looking for their leader, each with the leader's address.
    pub fn take_unintroduced(&mut self, job: &Key) -> Vec<(Arc<Pod>, IpAddr)> {
        let pods = self.jobs.get_mut(job).into_iter().flat_map(HashMap::values_mut);
        let (leaders, members): (Vec<_>, Vec<_>) = pods
            .filter(|entry| is_listening(&entry.pod) && !entry.pod.is_deleted() && entry.pod.member.is_some())
            .partition(|entry| entry.pod.replica() == Some(0));
        let introductions = members.into_iter().filter_map(|member| {
            let own = leaders.iter().map(|leader| &leader.pod).filter(|leader| {
                (&leader.attempt_id, leader.resize_count) == (&member.pod.attempt_id, member.pod.resize_count)
            });
            let leader = own.max_by_key(|leader| leader.member)?;
            // A member that has run looks for a leader again only if that has been replaced.
            let looks = member.pod.trainer != Trainer::Running
                || (leader.is_replacement()
                    && (leader.trainer != Trainer::Running || leader.spare.is_some()));
            let address = leader.address?;
            (looks && member.introduced.replace(address) != Some(address))
                .then(|| (member.pod.clone(), address))
        });
        introductions.collect()
    }

    /// Notes what a running agent has answered. Returns whether that has changed the pod.
    pub fn edit_unended(&mut self, job: &Key, pod: &Pod, edit: impl FnOnce(&mut Pod)) -> bool {
        let entry = self.jobs.get_mut(job).and_then(|pods| pods.get_mut(&pod.uid));
        let Some(entry) = entry.filter(|entry| !entry.pod.has_ended()) else { return false };
        let mut edited = Pod::clone(&entry.pod);
        edit(&mut edited);
        let changed = edited != *entry.pod;
        if changed {
            entry.pod = Arc::new(edited);
        }
        changed
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
    use k8s_openapi::jiff::Timestamp;
    use serde_json::json;

    use super::*;
    use crate::api::{ATTEMPT_LABEL, JOB_LABEL, MAIN_CONTAINER, REPLICA_LABEL, RUN_LABEL};
    use crate::render::{ATTEMPT_ID_LABEL, POLICY_ANNOTATION};

    fn pod(uid: &str, version: u32, phase: &str) -> StoredPod {
        let labels = json!({JOB_LABEL: "a", RUN_LABEL: "1", ATTEMPT_LABEL: "1", REPLICA_LABEL: "0"});
        let metadata = json!({"name": uid, "namespace": "n", "uid": uid, "resourceVersion": version.to_string(), "labels": labels});
        serde_json::from_value(json!({"metadata": metadata, "status": {"phase": phase}})).unwrap()
    }

    fn job() -> Key {
        Key::new("a").within("n")
    }

    #[test]
    fn a_late_answer_neither_rewinds_a_pod_nor_revives_it() {
        let mut index = Index::default();
        assert_eq!(index.update(&pod("p", 10, "Failed")), Some(job()));
        index.record_answer(&pod("p", 9, "Pending"));
        assert!(index.pods(&job())[0].finished);

        index.delete(&pod("p", 11, "Failed"));
        index.forget_gone(&job(), |_| true);
        index.record_answer(&pod("p", 9, "Pending"));
        assert!(index.jobs.is_empty());
    }

    #[test]
    fn a_force_deletion_does_not_shorten_a_grace_period_that_had_begun() {
        let deleted = |version, second| {
            let mut pod = pod("p", version, "Running");
            pod.metadata.deletion_timestamp = Some(Time(Timestamp::from_second(second).unwrap()));
            pod
        };
        for in_order in [true, false] {
            let mut index = Index::default();
            if in_order {
                index.update(&deleted(1, 120));
            }
            index.delete(&deleted(2, 0));
            if !in_order {
                index.update(&deleted(1, 120));
            }
            assert_eq!(index.pods(&job())[0].deletion_time, Some(120));
        }
    }

    #[test]
    fn a_member_is_introduced_once_in_each_state_to_the_leader_of_its_own_gang() {
        let (mut index, mut version) = (Index::default(), 0);
        let mut see = |name: &str, status| {
            version += 1;
            let labels = json!({JOB_LABEL: "a", RUN_LABEL: "1", ATTEMPT_LABEL: "1", REPLICA_LABEL: name[2..3], ATTEMPT_ID_LABEL: name[4..]});
            let metadata = json!({"name": name, "namespace": "n", "uid": name, "resourceVersion": version.to_string(), "labels": labels, "annotations": {POLICY_ANNOTATION: "{}"}});
            index.update(&serde_json::from_value(json!({"metadata": metadata, "status": status})).unwrap());
            let due = index.take_unintroduced(&job());
            Vec::from_iter(due.iter().map(|(member, leader)| format!("{} {leader}", member.name)))
        };
        let running = |started| {
            let trainer = json!({"name": MAIN_CONTAINER, "started": started, "state": {"running": {}}});
            json!({"podIP": "10.0.0.2", "containerStatuses": [trainer]})
        };
        assert!(see("a-0-old", json!({"podIP": "10.0.0.9"})).is_empty());
        assert!(see("a-1-new", json!({"podIP": "10.0.0.2"})).is_empty());
        assert!(see("a-2-new", json!({})).is_empty());
        assert_eq!(see("a-0-new", json!({"podIP": "10.0.0.1"})), ["a-1-new 10.0.0.1"]);
        assert!(see("a-1-new", json!({"podIP": "10.0.0.2"})).is_empty());
        assert_eq!(see("a-1-new", running(false)), ["a-1-new 10.0.0.1"]);
        assert!(see("a-1-new", running(true)).is_empty());
    }

    #[test]
    fn a_list_reveals_deletions_but_spares_pods_made_meanwhile() {
        let mut index = Index::default();
        index.update(&pod("kept", 1, "Running"));
        index.update(&pod("deleted", 2, "Running"));
        index.record_answer(&pod("new", 3, "Pending"));
        let listing = Listing { version: "2".into(), uids: ["kept".into()].into() };
        assert_eq!(index.mark_unlisted(&listing, |_| true).len(), 1);
        let gone: Vec<_> =
            index.pods(&job()).iter().filter(|pod| pod.gone).map(|pod| pod.name.to_string()).collect();
        assert_eq!(gone, ["deleted"]);

        assert_eq!(index.update(&pod("deleted", 2, "Running")), None);
        index.update(&pod("deleted", 4, "Running"));
        assert!(index.pods(&job()).iter().all(|pod| !pod.gone), "its label was put back");
    }
}
