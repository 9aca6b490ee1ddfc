//! Lean views of objects: reading one must be cheap, and must not fail whatever a user has put in it.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{OwnerReference, Time};

/// Whether one `resourceVersion` is later than another of the same kind.
pub fn is_later(version: Option<&str>, than: Option<&str>) -> bool {
    let order = |version: Option<&str>| version.and_then(|version| version.parse::<u128>().ok());
    order(version) > order(than)
}

/// Makes a type of our own, with a `metadata` field, a view of one kind of namespaced object.
macro_rules! view_of {
    ($view:ty, $kind:ty) => {
        impl kube::Resource for $view {
            type DynamicType = ();
            type Scope = kube::core::NamespaceResourceScope;

            fn kind(_: &()) -> std::borrow::Cow<'_, str> {
                <$kind>::kind(&())
            }
            fn group(_: &()) -> std::borrow::Cow<'_, str> {
                <$kind>::group(&())
            }
            fn version(_: &()) -> std::borrow::Cow<'_, str> {
                <$kind>::version(&())
            }
            fn plural(_: &()) -> std::borrow::Cow<'_, str> {
                <$kind>::plural(&())
            }
            fn meta(&self) -> &kube::core::ObjectMeta {
                &self.metadata
            }
            fn meta_mut(&mut self) -> &mut kube::core::ObjectMeta {
                &mut self.metadata
            }
        }
    };
}

pub(super) use view_of;

/// Reads metadata without `managedFields`, which can nest deeper than serde_json will go, or others' annotations.
pub fn lean_metadata<'de, D: serde::Deserializer<'de>>(
    deserializer: D,
) -> Result<kube::core::ObjectMeta, D::Error> {
    #[derive(serde::Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Lean {
        name: Option<String>,
        namespace: Option<String>,
        uid: Option<String>,
        resource_version: Option<String>,
        generation: Option<i64>,
        creation_timestamp: Option<Time>,
        deletion_timestamp: Option<Time>,
        labels: Option<BTreeMap<String, String>>,
        annotations: Option<BTreeMap<String, String>>,
        owner_references: Option<Vec<OwnerReference>>,
    }

    let mut lean: Lean = serde::Deserialize::deserialize(deserializer)?;
    lean.annotations.iter_mut().for_each(|all| all.retain(|key, _| key.starts_with("muster.dev/")));
    Ok(kube::core::ObjectMeta {
        name: lean.name,
        namespace: lean.namespace,
        uid: lean.uid,
        resource_version: lean.resource_version,
        generation: lean.generation,
        creation_timestamp: lean.creation_timestamp,
        deletion_timestamp: lean.deletion_timestamp,
        labels: lean.labels,
        annotations: lean.annotations.filter(|ours| !ours.is_empty()),
        owner_references: lean.owner_references,
        ..Default::default()
    })
}
