//! Lean views of the objects that the API server stores. Reading one must be cheap, and must not fail whatever a
//! user has put in it.

mod backup;
mod job;
mod node;
mod pod;
mod sweep;
mod volumes;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::Deserialize;
use serde::de::IgnoredAny;

pub use self::backup::LAST_APPLIED;
pub use self::job::{SpecSummary, StoredJob};
pub use self::node::StoredNode;
pub use self::pod::StoredPod;
pub use self::sweep::StoredSweep;
use crate::plan::SCHEDULING_ANNOTATIONS;
use crate::render::POLICY_ANNOTATION;

/// More than the operator reads of any of muster's own annotations, but the policy.
const MAX_ANNOTATION_BYTES: usize = 4 << 10;
/// A pod's policy is also in one of its variables, which Linux limits to this.
const MAX_POLICY_BYTES: usize = 128 << 10;

/// An object of any kind, less all but its metadata.
#[derive(Clone, Deserialize)]
pub struct StoredMetadata {
    #[serde(deserialize_with = "lean_metadata")]
    pub metadata: ObjectMeta,
}

impl AsRef<ObjectMeta> for StoredMetadata {
    fn as_ref(&self) -> &ObjectMeta {
        &self.metadata
    }
}

/// A `resourceVersion` as a number, by which the states of one kind of object can be ordered.
pub fn version(metadata: &ObjectMeta) -> u128 {
    metadata.resource_version.as_ref().and_then(|version| version.parse().ok()).unwrap_or(0)
}

/// Reads metadata without `managedFields`, which can nest deeper than serde_json will go, or unused annotations.
fn lean_metadata<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<ObjectMeta, D::Error> {
    #[derive(Deserialize)]
    struct Lean {
        #[serde(default, rename = "managedFields")]
        _managed_fields: IgnoredAny,
        #[serde(flatten)]
        rest: ObjectMeta,
    }

    let mut metadata = ObjectMeta { finalizers: None, ..Lean::deserialize(deserializer)?.rest };
    if let Some(annotations) = &mut metadata.annotations {
        annotations.retain(|key, value| {
            let mut prefixes = ["muster.dev/"].into_iter().chain(SCHEDULING_ANNOTATIONS);
            prefixes.any(|prefix| key.starts_with(prefix)) || backup::may_hold_status(key, value)
        });
        for (key, value) in annotations.iter_mut().filter(|(key, _)| key.starts_with("muster.dev/")) {
            let most = if key == POLICY_ANNOTATION { MAX_POLICY_BYTES } else { MAX_ANNOTATION_BYTES };
            value.truncate(value.floor_char_boundary(most));
            value.shrink_to_fit();
        }
    }
    metadata.annotations.take_if(|ours| ours.is_empty());
    Ok(metadata)
}
