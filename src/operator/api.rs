//! Requests to the API server: few at once, each with a deadline, and patient when it is busy.

use std::time::Duration;

use http::Method;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::Semaphore;

use super::jittered;

const CONCURRENT_REQUESTS: usize = 48;
/// Without one, a single hung request would block its job for ever.
const DEADLINE: Duration = Duration::from_secs(20);
const RETRIES_WHEN_BUSY: u32 = 6;

pub struct Api {
    pub client: kube::Client,
    /// Served in order of arrival, so a small job is not kept waiting by a large one.
    slots: Semaphore,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}", .0.message)]
    Refused(Box<kube::core::Status>),
    #[error("{0}")]
    Failed(String),
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    pub fn code(&self) -> Option<u16> {
        match self {
            Self::Refused(status) => Some(status.code),
            Self::Failed(_) => None,
        }
    }

    pub fn is_conflict(&self) -> bool {
        self.code() == Some(409)
    }

    pub fn other(error: impl ToString) -> Self {
        Self::Failed(error.to_string())
    }
}

/// The path of a kind's objects. Every kind that muster touches has a regular plural.
pub fn collection((api_version, kind): (&str, &str), namespace: Option<&str>) -> String {
    let root = if api_version.contains('/') { "apis" } else { "api" };
    let scope = namespace.map(|namespace| format!("namespaces/{namespace}/")).unwrap_or_default();
    let ending = if kind.ends_with('s') { "es" } else { "s" };
    format!("/{root}/{api_version}/{scope}{}{ending}", kind.to_lowercase())
}

/// The path of one object. Some names are the user's, so nothing in one may end the segment.
pub fn path(kind: (&str, &str), namespace: Option<&str>, name: &str) -> String {
    let name: String = name
        .chars()
        .map(|letter| if letter.is_ascii_alphanumeric() || letter == '.' { letter } else { '-' })
        .collect();
    format!("{}/{name}", collection(kind, namespace))
}

/// The path of the objects of `object`'s kind and namespace.
pub fn collection_of(object: &Value) -> String {
    let text = |pointer| object.pointer(pointer).and_then(Value::as_str);
    collection(
        (text("/apiVersion").unwrap_or_default(), text("/kind").unwrap_or_default()),
        text("/metadata/namespace"),
    )
}

impl Api {
    pub fn new(client: kube::Client) -> Self {
        Self { client, slots: Semaphore::new(CONCURRENT_REQUESTS) }
    }

    pub fn is_busy(&self) -> bool {
        self.slots.available_permits() == 0
    }

    pub async fn read<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        self.send(Method::GET, path, Vec::new()).await
    }

    pub async fn find<T: DeserializeOwned>(&self, path: &str) -> Result<Option<T>> {
        unless_missing(self.read(path).await)
    }

    /// Unknown fields are refused, since dropping a misspelt setting would be a silent mistake.
    pub async fn create<T: DeserializeOwned>(&self, object: Value) -> Result<T> {
        let path = collection_of(&object) + "?fieldManager=muster&fieldValidation=Strict";
        let body = object.to_string().into_bytes();
        drop(object);
        self.send(Method::POST, &path, body).await
    }

    pub async fn replace<T: DeserializeOwned>(&self, path: &str, object: &Value) -> Result<T> {
        self.send(Method::PUT, &format!("{path}?fieldManager=muster"), object.to_string().into()).await
    }

    /// Replaces the status, if the object is still at `version`. A PUT that left out the labels and annotations
    /// would take them from their owner, whose server-side apply could then never remove one.
    pub async fn set_status<T: DeserializeOwned>(
        &self,
        path: &str,
        version: Option<&str>,
        status: &impl serde::Serialize,
    ) -> Result<T> {
        let patch = serde_json::json!([
            {"op": "replace", "path": "/metadata/resourceVersion", "value": version},
            {"op": "add", "path": "/status", "value": status},
        ]);
        self.send(Method::PATCH, &format!("{path}/status?fieldManager=muster"), patch.to_string().into())
            .await
    }

    pub async fn patch<T: DeserializeOwned>(&self, path: &str, patch: &Value) -> Result<Option<T>> {
        unless_missing(
            self.send(Method::PATCH, &format!("{path}?fieldManager=muster"), patch.to_string().into()).await,
        )
    }

    /// With a `uid`, another object that has taken the name is left alone.
    pub async fn delete<T: DeserializeOwned>(&self, path: &str, uid: Option<&str>) -> Result<Option<T>> {
        let options = serde_json::json!({"preconditions": {"uid": uid}, "propagationPolicy": "Background"});
        match self.send(Method::DELETE, path, options.to_string().into()).await {
            Err(error) if error.is_conflict() => Ok(None),
            result => unless_missing(result),
        }
    }

    async fn send<T: DeserializeOwned>(&self, method: Method, path: &str, body: Vec<u8>) -> Result<T> {
        let format = match (&method, body.first()) {
            (&Method::PATCH, Some(b'[')) => "application/json-patch+json",
            (&Method::PATCH, _) => "application/merge-patch+json",
            _ => "application/json",
        };
        let request =
            http::Request::builder().method(method).uri(path).header(http::header::CONTENT_TYPE, format);
        let request = request.body(body).map_err(Error::other)?;
        // The slot is kept while backing off, which slows the whole operator down as the server asks.
        let _slot = self.slots.acquire().await.map_err(Error::other)?;
        let mut retries = 0;
        loop {
            let answer = tokio::time::timeout(DEADLINE, self.client.request_text(request.clone())).await;
            match answer.map_err(|_| Error::other("the API server did not answer in time"))? {
                Ok(text) => return serde_json::from_str(&text).map_err(Error::other),
                Err(kube::Error::Api(status)) if status.code == 429 && retries < RETRIES_WHEN_BUSY => {
                    let asked = status.details.map_or(0, |details| details.retry_after_seconds.min(10));
                    tokio::time::sleep(
                        Duration::from_secs(asked.into()) + jittered(Duration::from_millis(250 << retries)),
                    )
                    .await;
                    retries += 1;
                }
                Err(kube::Error::Api(status)) => return Err(Error::Refused(status)),
                Err(error) => return Err(Error::other(error)),
            }
        }
    }
}

fn unless_missing<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.code() == Some(404) => Ok(None),
        result => result.map(Some),
    }
}
