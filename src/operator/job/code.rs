//! Tells whether a job's code is what keeps its pods from mounting their volumes.

use k8s_openapi::api::core::v1::Secret;
use serde_json::json;

use super::Context;
use crate::plan::Plan;

/// A Secret of the code that does not exist.
///
/// The operator may not read a Secret. It may create one, and a dry run of that succeeds only if the name is free.
pub async fn find_missing(context: Context<'_>, plan: Option<&Plan>) -> Option<String> {
    let secrets = context.api.of::<Secret>(context.job.namespace());
    for name in &plan?.code_secrets {
        let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}});
        if secrets.dry_run(secret.to_string()).await.is_ok() {
            return Some(name.clone());
        }
    }
    None
}
