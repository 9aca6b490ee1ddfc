//! The operator's process, and what all of its controllers share. Each controller is a folder.

mod api;
mod election;
mod events;
#[cfg(test)]
mod fake;
mod job;
mod metrics;
mod reflector;
mod server;
mod sweep;
mod thread;
mod watch;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::Context as _;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::EnvFilter;

use self::api::Api;
use self::election::Election;
#[cfg(test)]
use self::fake::now;
use self::metrics::Share;
use self::thread::ControllerThread;
use crate::plan::Site;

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

/// Runs until told to stop. This thread only keeps the Lease and serves the probes and metrics, so that no job can
/// hold those up.
pub async fn run(options: Options, site: Site, mut config: kube::Config) -> anyhow::Result<()> {
    start_logging(options.log_format);
    // The client's own retries last minutes, long after another operator may have taken over.
    config.default_retry = false;
    let client = kube::Client::try_from(config.clone())?;
    let mut registry = Registry::with_prefix("muster");
    let leading = Gauge::<i64>::default();
    registry.register("leader", "1 on the operator that acts, 0 on a standby", leading.clone());
    let (job_metrics, sweep_metrics) = (job::Metrics::new(&mut registry), sweep::Metrics::new(&mut registry));
    let ready = Arc::new(AtomicBool::new(false));
    let started = server::start(options.listen_port, Arc::new(registry), ready.clone()).await;
    started.context("cannot listen on --listen-port")?;

    let scopes = watch::scopes(&options.namespaces);
    let taints = site.departure_taints();
    let plan: job::PlanFn = Arc::new(move |job, run, size| job.plan(run, size, &site));
    let set_ready = move || ready.store(true, Ordering::Relaxed);
    let on_ready = set_ready.clone();
    let control = async move || {
        let _leading = Share::new(leading, 1);
        // A client's connections are served by the thread that made it.
        let client = kube::Client::try_from(config)?;
        tokio::select! {
            () = job::control(Api::new(client.clone()), &scopes, &taints, plan, job_metrics, on_ready) => {}
            () = sweep::control(Api::new(client), &scopes, sweep_metrics) => {}
        }
        anyhow::bail!("a controller stopped")
    };
    let thread = ControllerThread::default();
    let mut election = options.lease.as_deref().map(|lease| Election::new(client.clone(), lease));
    let lead = async {
        let Some(election) = &mut election else { return thread.run(control).await };
        loop {
            election.acquire(&set_ready).await;
            // Losing the Lease cancels every reconcile, and drops the caches.
            tokio::select! {
                () = election.keep() => {}
                result = thread.run(control.clone()) => return result,
            }
            thread.stopped().await;
        }
    };
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    tokio::select! {
        result = lead => return result,
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    tracing::info!("stopping");
    thread.stopped().await;
    if let Some(election) = election {
        election.resign().await;
    }
    Ok(())
}

fn start_logging(format: LogFormat) {
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| EnvFilter::new("warn,muster=info"));
    let log = tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr).with_ansi(false);
    match format {
        LogFormat::Text => log.init(),
        LogFormat::Json => log.json().flatten_event(true).with_span_list(false).init(),
    }
}

#[cfg(not(test))]
fn now() -> k8s_openapi::jiff::Timestamp {
    k8s_openapi::jiff::Timestamp::now()
}

/// From half of `base` to all of it, so that many retries do not come as one.
fn jittered(base: Duration) -> Duration {
    base.mul_f64(0.5 + fastrand::f64() / 2.0)
}
