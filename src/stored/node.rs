//! A node, less all but its name and its taints.

use kube::core::ObjectMeta;
use serde::Deserialize;

use super::lean_metadata;

#[derive(Clone, Debug, Deserialize, kube::Resource)]
#[resource(inherit = k8s_openapi::api::core::v1::Node)]
pub struct StoredNode {
    #[serde(deserialize_with = "lean_metadata")]
    pub metadata: ObjectMeta,
    #[serde(default)]
    spec: Spec,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Spec {
    taints: Vec<Taint>,
}

#[derive(Clone, Debug, Deserialize)]
struct Taint {
    key: String,
}

impl AsRef<ObjectMeta> for StoredNode {
    fn as_ref(&self) -> &ObjectMeta {
        &self.metadata
    }
}

impl StoredNode {
    pub fn name(&self) -> &str {
        self.metadata.name.as_deref().unwrap_or_default()
    }

    /// The keys of its taints.
    pub fn taints(&self) -> impl Iterator<Item = &str> {
        self.spec.taints.iter().map(|taint| &*taint.key)
    }
}
