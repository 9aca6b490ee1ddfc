//! Reaching a cluster as kubectl does, and saying why a request failed.

use std::error::Error;
use std::fmt::Debug;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, anyhow};
use kube::api::{ListParams, PatchParams};
use kube::config::Kubeconfig;
use kube::core::NamespaceResourceScope;
use kube::runtime::watcher;
use kube::{Api, Client, Config, Resource};
use serde::de::DeserializeOwned;

use super::{kubeconfig, output, proxy};
use crate::stored::StoredSweep;

pub const FIELD_MANAGER: &str = "muster-cli";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);

/// kubectl's flags.
#[derive(clap::Args)]
#[group(skip)]
#[command(next_help_heading = "Cluster")]
pub struct Options {
    /// The job's namespace [default: the context's]
    #[arg(short, long, global = true)]
    pub namespace: Option<String>,
    /// The kubeconfig context to use
    #[arg(long, global = true)]
    context: Option<String>,
    /// The kubeconfig file [default: $KUBECONFIG, then ~/.kube/config, then the pod's service account]
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
}

impl Options {
    pub fn config(&self) -> Result<Config> {
        let file = self.kubeconfig.as_ref().map_or_else(Kubeconfig::read, Kubeconfig::read_from);
        let given = self.kubeconfig.is_some() || self.context.is_some();
        let loaded =
            file.map_err(Into::into).and_then(|file| kubeconfig::load(file, self.context.as_deref()));
        let in_pod = || if given { None } else { Some((Config::incluster().ok()?, None)) };
        let (mut config, proxy_url) = loaded.or_else(|error| in_pod().ok_or(error)).map_err(|error| {
            anyhow!("no cluster is configured ({error}): set KUBECONFIG, or give --kubeconfig or --context")
        })?;
        config.proxy_url =
            proxy::choose(&config.cluster_url, proxy_url.as_deref(), |name| std::env::var(name).ok())?;
        if let Some(namespace) = &self.namespace {
            config.default_namespace.clone_from(namespace);
        }
        Ok(config)
    }

    pub async fn connect(&self) -> Result<Connection> {
        let mut config = self.config()?;
        config.connect_timeout = Some(CONNECT_TIMEOUT);
        let (mut server, namespace) = (config.cluster_url.to_string(), config.default_namespace.clone());
        if let Some(url) = &config.proxy_url {
            server += &format!(" through the proxy {}", proxy::address(url));
        }
        let client =
            Client::try_from(config).map_err(|error| anyhow!("cannot use the kubeconfig: {error}"))?;
        Ok(Connection { client, namespace, server })
    }
}

/// One namespace of one cluster.
#[derive(Clone)]
pub struct Connection {
    pub client: Client,
    pub namespace: String,
    server: String,
}

/// A patch that `managedFields` credits to this program.
pub fn by_us() -> PatchParams {
    PatchParams { field_manager: Some(FIELD_MANAGER.into()), ..PatchParams::default() }
}

impl Connection {
    pub fn api<Kind: Resource<Scope = NamespaceResourceScope, DynamicType = ()>>(&self) -> Api<Kind> {
        Api::namespaced(self.client.clone(), &self.namespace)
    }

    /// The cluster's answer, which may be a refusal.
    pub async fn answer<T>(&self, request: impl Future<Output = kube::Result<T>>) -> Result<kube::Result<T>> {
        tokio::time::timeout(REQUEST_TIMEOUT, request).await.map_err(|_| {
            anyhow!("the cluster at {} does not answer: check the network and --context", self.server)
        })
    }

    pub async fn send<T>(&self, request: impl Future<Output = kube::Result<T>>) -> Result<T> {
        self.answer(request).await?.map_err(|error| self.explain(&error))
    }

    /// Hands over each object that has these labels. Only a page of them is held at a time.
    pub async fn for_each<Kind: Resource + Clone + Debug + DeserializeOwned>(
        &self,
        api: &Api<Kind>,
        labels: &str,
        mut take: impl FnMut(Kind),
    ) -> Result<()> {
        let mut page = ListParams::default().labels(labels).limit(500);
        loop {
            let list = self.send(api.list(&page)).await?;
            list.items.into_iter().for_each(&mut take);
            page.continue_token = list.metadata.continue_.filter(|token| !token.is_empty());
            if page.continue_token.is_none() {
                return Ok(());
            }
        }
    }

    /// Keeps what `keep` makes of each object that has these labels.
    pub async fn list<Kind: Resource + Clone + Debug + DeserializeOwned, Kept>(
        &self,
        api: &Api<Kind>,
        labels: &str,
        keep: impl Fn(Kind) -> Option<Kept>,
    ) -> Result<Vec<Kept>> {
        let mut kept = Vec::new();
        self.for_each(api, labels, |object| kept.extend(keep(object))).await?;
        Ok(kept)
    }

    /// The same for sweeps. It gives none if the cluster lacks their CRD, or the user may not list them.
    pub async fn list_sweeps<Kept>(
        &self,
        api: &Api<StoredSweep>,
        labels: &str,
        keep: impl Fn(StoredSweep) -> Option<Kept>,
    ) -> Result<Vec<Kept>> {
        match self.answer(api.list_metadata(&ListParams::default().limit(1))).await? {
            Err(error) if is_unknown_resource(&error) => Ok(Vec::new()),
            Err(error) if is_refusal(&error) => {
                output::note(format_args!("leaving out sweeps: {}", self.explain(&error)));
                Ok(Vec::new())
            }
            _ => self.list(api, labels, keep).await,
        }
    }

    pub fn explain(&self, error: &kube::Error) -> anyhow::Error {
        let server = &self.server;
        match error {
            kube::Error::Api(status) if status.code == 401 => {
                anyhow!("the cluster at {server} does not accept your credentials: log in again")
            }
            // Quotas and admission policies answer with the same code.
            kube::Error::Api(status) if status.code == 403 && status.message.contains(" cannot ") => {
                anyhow!("{}: ask an admin for that permission, or check -n", status.message)
            }
            _ if is_unknown_resource(error) => {
                anyhow!(
                    "the cluster at {server} lacks muster's resources: install muster's chart, or upgrade its CRDs"
                )
            }
            kube::Error::Api(status) => anyhow!("the cluster answered: {}", status.message),
            kube::Error::Auth(error) => anyhow!("cannot get credentials ({error}): log in again"),
            _ => {
                let causes = std::iter::successors(Some(error as &dyn Error), |error| (*error).source());
                let cause = causes.last().map(ToString::to_string).unwrap_or_default();
                anyhow!("cannot reach the cluster at {server} ({cause}): check that it is up, and --context")
            }
        }
    }
}

/// Whether a watch has been failing since its last news.
#[derive(Default)]
pub struct Outage(bool);

impl Outage {
    /// Says once that the watch is being tried again, or fails if that cannot help.
    pub fn tolerate(&mut self, error: watcher::Error, cluster: &Connection) -> Result<()> {
        use watcher::Error::{InitialListFailed, WatchFailed, WatchStartFailed};
        let (InitialListFailed(error) | WatchStartFailed(error) | WatchFailed(error)) = error else {
            return Ok(());
        };
        // An API server that is starting refuses everyone for a moment, so a refusal after an outage is retried.
        if !self.0 && is_refusal(&error) {
            return Err(cluster.explain(&error));
        }
        if !std::mem::replace(&mut self.0, true) {
            output::note(format_args!("still trying: {}", cluster.explain(&error)));
        }
        Ok(())
    }
}

pub fn is_refusal(error: &kube::Error) -> bool {
    matches!(error, kube::Error::Api(status) if [401, 403].contains(&status.code))
}

/// A missing object is named in the answer, and a missing CRD is not.
pub fn is_unknown_resource(error: &kube::Error) -> bool {
    let kube::Error::Api(status) = error else { return false };
    status.code == 404 && status.details.as_ref().is_none_or(|details| details.name.is_empty())
}
