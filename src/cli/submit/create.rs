//! Creates the job, and then the Secrets of its code. The job owns them, so they are deleted with it.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use kube::Resource;
use kube::api::{DeleteParams, PostParams, Preconditions};
use kube::core::Request;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tokio::signal::unix::SignalKind;

use super::name::random_suffix;
use crate::api::{Code, TrainingJob, TrainingSweep};
use crate::cli::cluster::{Connection, FIELD_MANAGER};
use crate::cli::manifest::Manifest;
use crate::cli::output;
use crate::cli::signals::Signals;
use crate::code::{self, PART_BYTES, SECRET_KEY};
use crate::json::without_nulls;
use crate::object::create_strictly;
use crate::stored::StoredMetadata;

/// Enough for a part over a link of 100 kbit/s.
const PART_TIMEOUT: Duration = Duration::from_secs(120);

/// Packed code, and the names of its Secrets.
pub struct Archive {
    bytes: Vec<u8>,
    names: Vec<String>,
}

impl Archive {
    /// The names are random, since the Secrets of a deleted job of the same name may still be there.
    pub fn new(job: &str, bytes: Vec<u8>) -> Self {
        let (parts, suffix) = (bytes.len().div_ceil(PART_BYTES), random_suffix());
        Self { bytes, names: (0..parts).map(|part| format!("{job}-code-{suffix}-{part}")).collect() }
    }

    pub fn code(&self) -> Code {
        Code { sha256: code::sha256(&self.bytes), secrets: self.names.clone() }
    }

    pub fn secrets(&self, namespace: &Value, owner: Option<Value>) -> Vec<Value> {
        let secret = |(name, part): (&String, &[u8])| {
            without_nulls(&json!({
                "apiVersion": "v1",
                "kind": "Secret",
                "type": "muster.dev/code",
                "metadata": {"name": name, "namespace": namespace, "ownerReferences": owner.as_ref().map(|it| [it])},
                "immutable": true,
                "data": {SECRET_KEY: ByteString(part.into())},
            }))
        };
        self.names.iter().zip(self.bytes.chunks(PART_BYTES)).map(secret).collect()
    }
}

pub async fn download(cluster: &Connection, code: &Code) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    for name in &code.secrets {
        let secret = cluster.send(cluster.api::<Secret>().get_opt(name)).await?;
        let part = secret.and_then(|secret| secret.data?.remove(SECRET_KEY));
        bytes.extend(part.with_context(|| format!("spec.code: the Secret {name} is gone: give --code"))?.0);
    }
    ensure!(code::sha256(&bytes) == code.sha256, "spec.code: its Secrets hold other code: give --code");
    Ok(bytes)
}

/// Leaves the job with all its code, or nothing. Gives the signal that cut the upload short, if one did.
pub async fn create(
    cluster: &Connection,
    manifest: &Manifest,
    archive: Option<&Archive>,
    signals: &mut Signals,
) -> Result<Option<SignalKind>> {
    let (job, namespace) = (&manifest.json, Some(cluster.namespace.as_str()));
    let path = if manifest.is_sweep() {
        TrainingSweep::url_path(&(), namespace)
    } else {
        TrainingJob::url_path(&(), namespace)
    };
    let jobs = Request::new(path);
    let unsure = || {
        format!(
            "{} may have been created: see `muster list`",
            job["metadata"]["name"].as_str().unwrap_or_default()
        )
    };
    // A signal waits for this answer, without which the job could not be taken back.
    let StoredMetadata { metadata: created } =
        match cluster.answer(post(cluster, &jobs, job)).await.with_context(unsure)? {
            Ok(created) => created,
            Err(kube::Error::Api(status)) if status.is_already_exists() => {
                bail!("{}: choose another --name, or leave it out for a fresh one", status.message)
            }
            Err(error @ (kube::Error::Api(_) | kube::Error::Auth(_))) => return Err(cluster.explain(&error)),
            Err(error) => bail!("{}. If it was reached, {}", cluster.explain(&error), unsure()),
        };
    let Some(archive) = archive else { return Ok(None) };
    let owner = json!({"apiVersion": job["apiVersion"], "kind": job["kind"], "name": created.name, "uid": created.uid});
    let ending = tokio::select! {
        biased;
        signal = signals.next() => Ok(Some(signal)),
        uploaded = upload(cluster, archive.secrets(&Value::Null, Some(owner))) => uploaded.map(|()| None),
    };
    output::print_transient("");
    if matches!(ending, Ok(None)) {
        return ending;
    }
    let only = Preconditions { uid: created.uid, resource_version: None };
    let (name, options) = (created.name.unwrap_or_default(), DeleteParams::background().preconditions(only));
    let deleted = tokio::select! {
        deleted = cluster.send(cluster.client.request::<IgnoredAny>(jobs.delete(&name, &options)?)) => deleted.map(drop),
        _ = signals.next() => Err(anyhow!("interrupted")),
    };
    match deleted {
        Err(error) => {
            output::note(format_args!("{name} lacks its code and will fail, but cannot be deleted: {error}"))
        }
        Ok(()) if ending.is_ok() => output::note("interrupted: nothing was submitted"),
        Ok(()) => {}
    }
    ending
}

async fn upload(cluster: &Connection, secrets: Vec<Value>) -> Result<()> {
    let api = Request::new(Secret::url_path(&(), Some(&cluster.namespace)));
    for (index, secret) in secrets.iter().enumerate() {
        output::print_transient(&format!("uploading part {} of {}", index + 1, secrets.len()));
        let answer = tokio::time::timeout(PART_TIMEOUT, post::<IgnoredAny>(cluster, &api, secret)).await;
        answer
            .map_err(|_| anyhow!("the upload timed out: check the network"))?
            .map_err(|error| cluster.explain(&error))?;
    }
    Ok(())
}

async fn post<T: serde::de::DeserializeOwned>(
    cluster: &Connection,
    api: &Request,
    object: &Value,
) -> kube::Result<T> {
    let by_us = PostParams { field_manager: Some(FIELD_MANAGER.into()), dry_run: false };
    let request = create_strictly(api, &by_us, object.to_string());
    cluster.client.request(request.map_err(kube::Error::BuildRequest)?).await
}
