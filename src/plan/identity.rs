//! The names of a job's objects. They are deterministic, so creating an object twice does no harm.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde_json::Value;

use super::Findings;
use crate::api::EDITABLE_FIELDS;
use crate::digest::digest;
use crate::json::without_nulls;
use crate::protocol::MemberId;

/// One run of one job.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity {
    pub name: String,
    pub namespace: Option<String>,
    /// Empty for a job that is in no cluster.
    pub uid: String,
    pub run: u32,
}

impl Identity {
    pub fn new(metadata: &ObjectMeta, run: u32) -> Self {
        Self {
            name: metadata
                .name
                .clone()
                .or_else(|| Some(metadata.generate_name.clone()? + "xxxxx"))
                .unwrap_or_default(),
            namespace: metadata.namespace.clone(),
            uid: metadata.uid.clone().unwrap_or_default(),
            run,
        }
    }

    pub fn check(&self, findings: &mut Findings) {
        if self.name.is_empty() {
            findings.refuse("metadata.name", "is missing: name the job");
        } else if self.name.len() > 63 {
            findings.refuse("metadata.name", "is longer than 63 characters: shorten it");
        } else if !self.name.split('.').all(is_dns_label) {
            findings.refuse(
                "metadata.name",
                "must be lower-case letters and digits, with `-` or `.` between them",
            );
        }
    }

    /// A hash that differs for every attempt of every run of every job.
    pub fn attempt_id(&self, attempt: u32) -> String {
        digest(&format!("{}/{}/{attempt}", self.uid, self.run), 8)
    }

    /// `MUSTER_RUN_ID`. Users publish it, so it has only a hash of the UID, which is the status port's token.
    /// It starts with a letter, so that no program reads it as a number.
    pub fn run_id(&self) -> String {
        format!("{}-{}", self.stem(), digest(&format!("run/{}/{}", self.uid, self.run), 16))
    }

    /// A replacement needs a name of its own, since the pod of a dead node stays until the node is removed.
    pub fn pod(&self, MemberId { replica, incarnation }: MemberId, attempt: u32) -> String {
        let id = self.attempt_id(attempt);
        let suffix = if incarnation == 0 { id } else { digest(&format!("{id}/{incarnation}"), 8) };
        format!("{}-{replica}-{suffix}", self.name)
    }

    /// The name of a pod that is made after `resize_count` resizes.
    pub fn pod_after(&self, resize_count: u32, member: MemberId, attempt: u32) -> String {
        if resize_count == 0 {
            return self.pod(member, attempt);
        }
        let suffix =
            digest(&format!("{}/{resize_count}/{}", self.attempt_id(attempt), member.incarnation), 8);
        format!("{}-{}-{suffix}", self.name, member.replica)
    }

    /// A spare keeps this name when it becomes a replica.
    pub fn spare(&self, number: u32, attempt: u32) -> String {
        format!("{}-spare{number}-{}", self.name, self.attempt_id(attempt))
    }

    /// The name of the Secret and of the headless Service, which last as long as the job.
    pub fn job_object_name(&self) -> String {
        format!("{}-{}", self.stem(), digest(&format!("{}/{}", self.name, self.uid), 6))
    }

    pub fn leader_service(&self) -> String {
        format!("{}-leader", self.job_object_name())
    }

    /// The name of the PodGroup and the claim template, which each run makes anew from its spec.
    pub fn run_object_name(&self) -> String {
        format!("{}-{}", self.job_object_name(), self.run)
    }

    /// The name that a StatefulSet would give the claim. It is the same in every run and attempt.
    pub fn volume_claim(&self, volume: &str, replica: u32) -> String {
        format!("{volume}-{}-{replica}", self.name)
    }

    pub fn hostname(&self, place: impl std::fmt::Display) -> String {
        format!("{}-{place}", self.stem())
    }

    /// Each replica's DNS name, relative to the namespace so that the cluster's domain does not matter.
    pub fn hosts(&self, replicas: u32) -> Vec<String> {
        if replicas == 1 {
            return vec!["localhost".into()];
        }
        let (stem, service) = (self.stem(), self.job_object_name());
        (0..replicas).map(|replica| format!("{stem}-{replica}.{service}")).collect()
    }

    /// The job's name as the start of a Service's, which has no dots and begins with a letter.
    pub(super) fn stem(&self) -> String {
        let prefix = if self.name.starts_with(|first: char| first.is_ascii_lowercase()) { "" } else { "j" };
        let plain = self.name.chars().map(|letter| if letter.is_ascii_alphanumeric() { letter } else { '-' });
        let stem: String = prefix.chars().chain(plain).take(40).collect();
        stem.trim_end_matches('-').to_owned()
    }
}

/// Whether text is lower-case letters and digits, with `-` between them. Its length is not checked.
pub(super) fn is_dns_label(text: &str) -> bool {
    let plain = text.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'));
    plain && !text.is_empty() && !text.starts_with('-') && !text.ends_with('-')
}

/// A hash of what runs. It is over the JSON that the user wrote, so that no upgrade of muster changes it.
pub fn spec_hash(spec: &Value) -> String {
    let mut spec = without_nulls(spec);
    if let Some(fields) = spec.as_object_mut() {
        fields.retain(|field, _| !EDITABLE_FIELDS.contains(&field.as_str()));
    }
    digest(&spec.to_string(), 16)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn any_job_name_gives_legal_service_and_host_names() {
        for name in ["7b-sft", "llama3.1", &"a".repeat(63), &format!("{}.{}", "1".repeat(38), "b".repeat(24))]
        {
            let identity = Identity { name: name.into(), namespace: None, uid: "u".into(), run: u32::MAX };
            for label in [identity.leader_service(), identity.run_object_name(), identity.hostname(9999)] {
                assert!(label.len() <= 63 && !label.contains('.'), "{label}");
                assert!(label.starts_with(|first: char| first.is_ascii_lowercase()), "{label}");
            }
        }
    }

    /// Checkpoints are found by it, so an upgrade must not change it.
    #[test]
    fn the_run_id_is_fixed_and_differs_between_runs_and_between_jobs_of_one_name() {
        let id = |name: &str, uid: &str, run| {
            Identity { name: name.into(), namespace: None, uid: uid.into(), run }.run_id()
        };
        assert_eq!(id("demo", "uid-1", 1), "demo-ea54e0270f6cfa39");
        assert_ne!(id("demo", "uid-1", 1), id("demo", "uid-1", 2));
        assert_ne!(id("demo", "uid-1", 1), id("demo", "uid-2", 1));
        let longest = id(&format!("7b.{}", "x".repeat(60)), "uid-1", u32::MAX);
        assert!(longest.len() <= 64 && longest.starts_with("j7b-x") && is_dns_label(&longest), "{longest}");
    }

    /// Running jobs hold this hash. If it changed, an upgrade would start them all again.
    #[test]
    fn the_spec_hash_is_fixed_and_ignores_editable_fields() {
        let spec = json!({"image": "i", "hyperparameters": {"lr": 0.1, "a": 1}, "command": ["x"]});
        let canonical = r#"{"command":["x"],"hyperparameters":{"a":1,"lr":0.1},"image":"i"}"#;
        assert_eq!(spec_hash(&spec), digest(canonical, 16));
        assert_eq!(digest("abc", 16), "ba7816bf8f01cfea");

        let mut edited = spec.clone();
        edited["suspend"] = true.into();
        edited["hyperparameters"]["unset"] = Value::Null;
        assert_eq!(spec_hash(&edited), spec_hash(&spec));
        edited["replicas"] = 1.into();
        assert_ne!(spec_hash(&edited), spec_hash(&spec));
    }
}
