//! Tells whether a job's code is what keeps its pods from mounting their volumes.

use k8s_openapi::api::core::v1::Secret;
use serde_json::json;

use crate::operator::api::Api;
use crate::plan::Plan;

/// A Secret of the code that does not exist.
///
/// The operator may not read a Secret. It may create one, and a dry run of that succeeds only if the name is free.
pub async fn find_missing(api: &Api, namespace: Option<&str>, plan: Option<&Plan>) -> Option<String> {
    for name in &plan?.code_secrets {
        let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}});
        if api.of::<Secret>(namespace).dry_run(secret.to_string()).await.is_ok() {
            return Some(name.clone());
        }
    }
    None
}
