//! Requests to the API server: few at once, each with a deadline, bounded in memory, and patient when it is busy.

use std::time::Duration;

use futures::{AsyncBufRead, AsyncReadExt, TryStreamExt};
use http::header::RETRY_AFTER;
use http_body_util::BodyExt;
use kube::Resource;
use kube::api::{
    ApiResource, DeleteParams, DynamicObject, GetParams, ListParams, Patch, PatchParams, PostParams,
    Preconditions, WatchParams,
};
use kube::core::{GroupVersionKind, ObjectList, ObjectMeta, Request, Status};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use super::jittered;
use crate::object::create_strictly;

const FIELD_MANAGER: &str = "muster";
const CONCURRENT_REQUESTS: usize = 48;
/// Without a deadline, a single hung request would block its job for ever.
const DEADLINE: Duration = Duration::from_secs(20);
/// In a large cluster the API server may go through many pods to fill one page.
const LIST_DEADLINE: Duration = Duration::from_secs(60);
const RETRIES_WHEN_BUSY: u32 = 6;
/// The longest wait that an API server asks for.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(32);
/// An answer holds the whole object, which a user can make very large. Past this size, few are read at once.
const SMALL_ANSWER: u64 = 64 << 10;
const CONCURRENT_LARGE_ANSWERS: usize = 3;
const MAX_PAGE_ITEMS: u32 = 250;
const MAX_PAGE_BYTES: u64 = 4 << 20;

type HttpRequest = http::Request<Vec<u8>>;

pub struct Api {
    client: kube::Client,
    /// Served in order of arrival, so a small job is not kept waiting by a large one.
    slots: Semaphore,
    large_answers: Semaphore,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}", .0.message)]
    Refused(Box<Status>),
    /// The API server has too many requests.
    #[error("{message}")]
    Busy { message: String, retry_after: Duration },
    #[error("{0}")]
    Failed(String),
    #[error("the object has changed since it was read")]
    Outdated,
    #[error("{0}")]
    Transport(#[from] kube::Error),
    #[error("{0}")]
    Unsendable(#[from] kube::core::request::Error),
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    pub fn code(&self) -> Option<u16> {
        match self {
            Self::Refused(status) => Some(status.code),
            Self::Busy { .. } => Some(429),
            Self::Failed(_) | Self::Transport(_) | Self::Unsendable(_) => None,
            Self::Outdated => Some(409),
        }
    }

    pub fn exists(&self) -> bool {
        matches!(self, Self::Refused(status) if status.is_already_exists())
    }

    /// A full quota refuses a create before the API server checks whether the object already exists.
    pub fn may_exist(&self) -> bool {
        self.exists() || self.code() == Some(403)
    }

    /// Whether the object itself is at fault. An admission policy or a webhook answers with the same codes, but
    /// names no field, and an admin can change it.
    pub fn is_malformed(&self) -> bool {
        let Self::Refused(status) = self else { return false };
        let mut causes = status.details.iter().flat_map(|details| &details.causes);
        (status.code == 400 && status.message.contains("cannot be handled as"))
            || (status.code == 422 && causes.any(|cause| !cause.field.is_empty()))
    }

    /// Priority and fairness refuses in plain text, as proxies do, and then only the header says how long to wait.
    fn from_answer(head: &http::response::Parts, body: &[u8]) -> Self {
        let code = head.status.as_u16();
        let in_plain_text = |_| Status::failure(String::from_utf8_lossy(body).trim(), "").with_code(code);
        let status: Status = serde_json::from_slice(body).unwrap_or_else(in_plain_text);
        if code != 429 {
            return Self::Refused(status.boxed());
        }
        let in_header = head.headers.get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
        let seconds = in_header.or(status.details.map(|details| details.retry_after_seconds.into()));
        let retry_after = Duration::from_secs(seconds.unwrap_or(0)).min(MAX_RETRY_AFTER);
        Self::Busy { message: status.message, retry_after }
    }

    pub fn other(error: impl ToString) -> Self {
        Self::Failed(error.to_string())
    }
}

impl Api {
    pub fn new(client: kube::Client) -> Self {
        Self {
            client,
            slots: Semaphore::new(CONCURRENT_REQUESTS),
            large_answers: Semaphore::new(CONCURRENT_LARGE_ANSWERS),
        }
    }

    pub fn of<K: Resource<DynamicType = ()>>(&self, namespace: Option<&str>) -> Collection<'_> {
        Collection { api: self, requests: Request::new(K::url_path(&(), namespace)) }
    }

    pub fn of_type(&self, (api_version, kind): (&str, &str), namespace: Option<&str>) -> Collection<'_> {
        let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
        let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, kind));
        Collection { api: self, requests: Request::new(DynamicObject::url_path(&resource, namespace)) }
    }

    async fn send<T: DeserializeOwned>(&self, request: HttpRequest) -> Result<T> {
        let answer = self.fetch(request, DEADLINE, u64::MAX).await?;
        serde_json::from_slice(&answer).map_err(Error::other)
    }

    /// The answer, or its first `max_bytes`.
    async fn fetch(&self, request: HttpRequest, deadline: Duration, max_bytes: u64) -> Result<Vec<u8>> {
        // The slot is kept while backing off, which slows the whole operator down as the server asks.
        let _slot = self.slots.acquire().await.map_err(Error::other)?;
        let mut retries = 0;
        loop {
            let answer = tokio::time::timeout(deadline, self.fetch_once(request.clone(), max_bytes)).await;
            match answer.map_err(|_| Error::other("the API server did not answer in time"))? {
                Err(Error::Busy { retry_after, .. }) if retries < RETRIES_WHEN_BUSY => {
                    tokio::time::sleep(retry_after + jittered(Duration::from_millis(250 << retries))).await;
                    retries += 1;
                }
                result => return result,
            }
        }
    }

    /// The body of a successful answer. kube's own methods drop the headers of a refusal.
    async fn open(&self, request: HttpRequest) -> Result<impl AsyncBufRead + Unpin + use<>> {
        let (head, body) = self.client.send(request.map(Into::into)).await?.into_parts();
        if !head.status.is_success() {
            return Err(Error::from_answer(&head, &body.collect_bytes().await?));
        }
        Ok(Box::pin(body.into_data_stream().map_err(std::io::Error::other)).into_async_read())
    }

    async fn fetch_once(&self, request: HttpRequest, max_bytes: u64) -> Result<Vec<u8>> {
        let mut body = self.open(request).await?.take(max_bytes);
        let mut answer = Vec::new();
        (&mut body).take(SMALL_ANSWER).read_to_end(&mut answer).await.map_err(Error::other)?;
        if answer.len() as u64 == SMALL_ANSWER {
            let _permit = self.large_answers.acquire().await.map_err(Error::other)?;
            body.read_to_end(&mut answer).await.map_err(Error::other)?;
        }
        Ok(answer)
    }
}

/// The objects of one kind in one namespace. Some names are the user's, and [`Request`] escapes them.
pub struct Collection<'a> {
    api: &'a Api,
    requests: Request,
}

impl Collection<'_> {
    pub fn path(&self) -> &str {
        &self.requests.url_path
    }

    pub async fn get<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        self.api.send(self.requests.get(name, &GetParams::default())?).await
    }

    pub async fn find<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        unless_missing(self.get(name).await)
    }

    /// Visits the objects that have these labels, and returns the list's resource version.
    ///
    /// The API server limits a page only by count. So a page that proves too large is asked for again with fewer
    /// objects, and each page's size sets the count of the next.
    pub async fn list<T: DeserializeOwned + Clone>(
        &self,
        labels: &str,
        mut visit: impl FnMut(T),
    ) -> Result<String> {
        let (mut params, mut count) = (ListParams::default().labels(labels), MAX_PAGE_ITEMS / 4);
        loop {
            params.limit = Some(count);
            let max_bytes = if count == 1 { u64::MAX } else { MAX_PAGE_BYTES };
            let json = self.api.fetch(self.requests.list(&params)?, LIST_DEADLINE, max_bytes).await?;
            if json.len() as u64 == max_bytes {
                count = count.div_ceil(8);
                continue;
            }
            let page: ObjectList<T> = serde_json::from_slice(&json).map_err(Error::other)?;
            let to_fill_half = u64::from(count) * (MAX_PAGE_BYTES / 2) / json.len() as u64;
            count = to_fill_half.clamp(1, MAX_PAGE_ITEMS.into()) as u32;
            page.items.into_iter().for_each(&mut visit);
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                return Ok(page.metadata.resource_version.unwrap_or_default());
            }
        }
    }

    /// The present resource version, from a list by a label that nothing has.
    pub async fn version(&self) -> Result<String> {
        self.list("muster.dev/nothing", |_: IgnoredAny| {}).await
    }

    /// Events as lines of JSON. A watch lasts, so it takes no slot.
    pub async fn watch(&self, labels: &str, version: &str) -> Result<impl AsyncBufRead + Unpin + use<>> {
        self.api.open(self.requests.watch(&WatchParams::default().labels(labels), version)?).await
    }

    pub async fn create<T: DeserializeOwned>(&self, json: String) -> Result<T> {
        self.api.send(create_strictly(&self.requests, &post_params(), json)?).await
    }

    pub async fn create_or_find<T: DeserializeOwned>(&self, name: &str, json: String) -> Result<T> {
        match self.create(json).await {
            Err(error) if error.may_exist() => self.find(name).await?.ok_or(error),
            result => result,
        }
    }

    /// Answers as [`Self::create`] would, and stores nothing.
    pub async fn dry_run(&self, json: String) -> Result<IgnoredAny> {
        let params = PostParams { dry_run: true, ..post_params() };
        self.api.send(create_strictly(&self.requests, &params, json)?).await
    }

    pub async fn replace_status(&self, name: &str, object: &Value) -> Result<IgnoredAny> {
        let json = object.to_string().into();
        self.api.send(self.requests.replace_subresource("status", name, &post_params(), json)?).await
    }

    /// Replaces the status, if the object has not changed since it was read. A PUT that left out the labels and
    /// annotations would take them from their owner, whose server-side apply could then never remove one.
    pub async fn set_status<T: DeserializeOwned>(
        &self,
        object: &ObjectMeta,
        status: &impl serde::Serialize,
    ) -> Result<T> {
        let (name, version) = (object.name.as_deref().unwrap_or_default(), &object.resource_version);
        let steps = json!([
            {"op": "replace", "path": "/metadata/resourceVersion", "value": version},
            {"op": "add", "path": "/status", "value": status},
        ]);
        let patch = Patch::<()>::Json(serde_json::from_value(steps).map_err(Error::other)?);
        let params = PatchParams::apply(FIELD_MANAGER);
        self.api.send(self.requests.patch_subresource("status", name, &params, &patch)?).await
    }

    pub async fn patch<T: DeserializeOwned>(&self, name: &str, patch: &Value) -> Result<Option<T>> {
        let request = self.requests.patch(name, &PatchParams::apply(FIELD_MANAGER), &Patch::Merge(patch))?;
        unless_missing(self.api.send(request).await)
    }

    /// With a `uid`, another object that has taken the name is left alone.
    pub async fn delete<T: DeserializeOwned>(&self, name: &str, uid: Option<&str>) -> Result<Option<T>> {
        let only = Preconditions { uid: uid.map(Into::into), resource_version: None };
        let params = DeleteParams::background().preconditions(only);
        match self.api.send(self.requests.delete(name, &params)?).await {
            Err(error) if error.code() == Some(409) => Ok(None),
            result => unless_missing(result),
        }
    }
}

fn post_params() -> PostParams {
    PostParams { field_manager: Some(FIELD_MANAGER.into()), dry_run: false }
}

fn unless_missing<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.code() == Some(404) => Ok(None),
        result => result.map(Some),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::operator::fake::{ApiServer, NAMESPACE};

    #[tokio::test]
    async fn a_list_of_large_objects_comes_in_small_pages() {
        let server = ApiServer::default();
        let sizes = [vec![10; 70], vec![1 << 20; 6], vec![10; 70]].concat();
        for (index, size) in sizes.iter().enumerate() {
            let object = json!({"metadata": {"name": format!("{index:03}")}, "data": "x".repeat(*size)});
            server.state().create("things", object).unwrap();
        }
        // The bytes visited between one request and the next.
        let mut pages = std::collections::BTreeMap::<usize, usize>::new();
        let visit = |object: Value| {
            *pages.entry(server.state().calls.len()).or_default() += object["data"].as_str().unwrap().len();
        };

        let api = Api::new(server.client());
        api.of_type(("v1", "Thing"), Some(NAMESPACE)).list("", visit).await.unwrap();

        assert_eq!(pages.values().sum::<usize>(), sizes.iter().sum::<usize>());
        assert!(pages.len() < 20 && pages.values().all(|bytes| *bytes < 4 << 20), "{pages:?}");
    }
}
