//! The controller: it watches jobs and their pods, and does what `lifecycle` decides.

mod actions;
mod api;
mod call;
mod creation;
mod election;
mod index;
mod introduce;
mod job;
mod metrics;
mod pod;
mod poll;
mod queue;
mod reconcile;
mod server;
mod view;
mod watch;

use std::collections::HashMap;
use std::path::PathBuf;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::Context as _;
use futures::channel::mpsc;
use futures::{StreamExt, future};
use kube::runtime::reflector::{self, ObjectRef, Store};
use kube::runtime::{Controller, controller};
use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::EnvFilter;

use self::api::Api;
use self::election::Election;
use self::index::Index;
pub use self::job::StoredJob;
use self::metrics::Metrics;
pub use self::pod::StoredPod;
use crate::plan::Site;

/// Jobs in hand at once. Their requests share the limit in [`Api`].
const CONCURRENT_JOBS: u16 = 64;

#[derive(Debug, clap::Args)]
pub struct Options {
    /// The agent's image and the site's defaults, as YAML
    #[arg(long, value_name = "FILE")]
    pub site: Option<PathBuf>,
    /// Watch only this namespace; repeat for more [default: all]
    #[arg(long = "watch-namespace", value_name = "NAMESPACE")]
    namespaces: Vec<String>,
    /// Act only while holding this Lease in the operator's own namespace
    #[arg(long, value_name = "NAME")]
    lease: Option<String>,
    /// Where to serve /healthz, /readyz and /metrics
    #[arg(long, value_name = "PORT", default_value_t = 8080)]
    listen_port: u16,
    /// How to write the log, which RUST_LOG filters
    #[arg(long, value_enum, default_value_t = LogFormat::Text)]
    log_format: LogFormat,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

type Key = ObjectRef<StoredJob>;

/// What every pass shares.
struct Context {
    api: Api,
    site: Site,
    metrics: Arc<Metrics>,
    jobs: Store<StoredJob>,
    index: Mutex<Index>,
    memos: Mutex<HashMap<Key, reconcile::Memo>>,
    /// Jobs to look at again, for a reason other than a change to the job itself.
    triggers: mpsc::UnboundedSender<Key>,
    introductions: mpsc::UnboundedSender<introduce::Introduction>,
    /// Woken by the first job that names a queue. Until then Kueue is left alone, since it may be absent.
    queue_in_use: tokio::sync::Notify,
}

impl Context {
    fn trigger(&self, job: Key) {
        // It fails only while the operator shuts down.
        let _ = self.triggers.unbounded_send(job);
    }
}

/// Runs until told to stop.
pub async fn run(options: Options, site: Site, mut config: kube::Config) -> anyhow::Result<()> {
    start_logging(options.log_format);
    // The client's own retries last minutes, long after another operator may have taken over.
    config.default_retry = false;
    let client = kube::Client::try_from(config)?;
    let (metrics, ready) = (Arc::new(Metrics::new()), Arc::new(AtomicBool::new(false)));
    let listener = server::listen(options.listen_port).await.context("cannot listen on --listen-port")?;
    tokio::spawn(server::serve(listener, metrics.clone(), ready.clone()));

    let mut election = options.lease.as_deref().map(|lease| Election::new(client.clone(), lease));
    let control =
        || control(Api::new(client.clone()), site.clone(), &options.namespaces, metrics.clone(), &ready);
    let lead = async {
        let Some(election) = &mut election else { return control().await };
        loop {
            election.acquire(|| ready.store(true, Ordering::Relaxed)).await;
            // Losing the lease drops every pass in mid-flight, and the caches with them.
            future::select(pin!(election.keep()), pin!(control())).await;
            metrics.report_on(None);
        }
    };
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    tokio::select! {
        () = lead => anyhow::bail!("a watch ended"),
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    tracing::info!("stopping");
    if let Some(election) = election {
        election.resign().await;
    }
    Ok(())
}

async fn control(api: Api, site: Site, namespaces: &[String], metrics: Arc<Metrics>, ready: &AtomicBool) {
    let (triggers, triggered) = mpsc::unbounded();
    let (introductions, to_introduce) = mpsc::unbounded();
    let (jobs, writer) = reflector::store();
    let (index, memos, queue_in_use) = Default::default();
    metrics.report_on(Some(jobs.clone()));
    let context =
        Arc::new(Context { api, site, metrics, jobs, index, memos, triggers, introductions, queue_in_use });
    let scopes = watch::scopes(namespaces);

    let (pods_listed, pods) = watch::pods(&context, &scopes);
    let reconcile = async {
        let _ = future::select_all(pods_listed.clone()).await;
        tracing::info!(version = env!("CARGO_PKG_VERSION"), "watching TrainingJobs");
        ready.store(true, Ordering::Relaxed);
        let jobs = watch::jobs(&context, &scopes, pods_listed, writer);
        let passes = Controller::for_stream(jobs, context.jobs.clone())
            .with_config(controller::Config::default().concurrency(CONCURRENT_JOBS))
            .reconcile_on(triggered)
            .run(reconcile::reconcile, reconcile::retry, context.clone());
        passes.for_each(async |result| forget_if_deleted(&context, result.err())).await;
    };
    tokio::select! {
        () = reconcile => {}
        () = pods => {}
        () = watch::workloads(&context, &scopes) => {}
        () = poll::leaders(&context) => {}
        () = introduce::members(&context, to_introduce) => {}
    }
}

/// No pass will come to see the last of a deleted job's pods.
fn forget_if_deleted<R, Q>(context: &Context, error: Option<controller::Error<R, Q>>) {
    if let Some(controller::Error::ObjectNotFound(job)) = error {
        let job = Key::new(&job.name).within(job.namespace.as_deref().unwrap_or_default());
        lock(&context.index).forget_gone(&job, |_| true);
    }
}

fn start_logging(format: LogFormat) {
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| EnvFilter::new("warn,muster=info"));
    let log = tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr).with_ansi(false);
    match format {
        LogFormat::Text => log.init(),
        LogFormat::Json => log.json().flatten_event(true).with_span_list(false).init(),
    }
}

/// Nothing panics while holding one of these, so a poisoned lock is still sound.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// From half of `base` to all of it, so that many retries do not come as one.
fn jittered(base: Duration) -> Duration {
    base.mul_f64(0.5 + fastrand::f64() / 2.0)
}
