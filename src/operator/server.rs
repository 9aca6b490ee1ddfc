//! Probes and metrics.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use axum::Router;
use axum::routing::get;
use http::StatusCode;
use prometheus_client::registry::Registry;
use tokio::net::TcpListener;

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Serves in a task of its own.
pub async fn start(port: u16, metrics: Arc<Registry>, ready: Arc<AtomicBool>) -> std::io::Result<()> {
    let readiness = move || match ready.load(Ordering::Relaxed) {
        true => (StatusCode::OK, "ok\n"),
        false => (StatusCode::SERVICE_UNAVAILABLE, "the API server has not answered yet\n"),
    };
    let encoded = move || {
        let mut text = String::new();
        // Writing to a string cannot fail.
        let _ = prometheus_client::encoding::text::encode(&mut text, &metrics);
        ([(http::header::CONTENT_TYPE, OPEN_METRICS)], text)
    };
    let routes = Router::new()
        .route("/healthz", get(|| async { "ok\n" }))
        .route("/readyz", get(|| async move { readiness() }))
        .route("/metrics", get(|| async move { encoded() }));
    // The first serves both families. The second is tried where the kernel has no IPv6.
    let addresses: [SocketAddr; 2] =
        [(Ipv6Addr::UNSPECIFIED, port).into(), (Ipv4Addr::UNSPECIFIED, port).into()];
    tokio::spawn(axum::serve(TcpListener::bind(addresses.as_slice()).await?, routes).into_future());
    Ok(())
}
