//! `muster port-forward`: each connection to a local port goes to the pod that stands for a replica at that time.

use std::net::Ipv4Addr;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use k8s_openapi::api::core::v1::Pod;
use tokio::net::{TcpListener, TcpStream};

use super::cluster::{self, Connection, is_refusal};
use super::output;
use super::target::Name;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    job: Name,
    /// The pod's port, after the local one if that differs; :6006 takes any that is free
    #[arg(value_name = "[LOCAL:]PORT", value_parser = ports)]
    ports: (u16, u16),
    /// The replica to reach
    #[arg(long, value_name = "N", default_value_t = 0)]
    replica: u32,
}

fn ports(text: &str) -> Result<(u16, u16), &'static str> {
    let (local, remote) = text.split_once(':').unwrap_or((text, text));
    let local = if local.is_empty() { Some(0) } else { local.parse().ok() };
    let remote = remote.parse().ok().filter(|port| *port != 0);
    local.zip(remote).ok_or("write 6006, or 8080:6006 for another local port")
}

pub async fn run(options: &Options, cluster: &cluster::Options) -> Result<()> {
    let Options { ports: (local, port), replica, .. } = *options;
    let job = options.job.find(cluster).await?;
    let (mut watch, name, cluster) = (job.watch(true).await?, &job.name, &job.cluster);
    ensure!(!watch.view.is_finished(), "{name} has finished: `muster restart {name}` runs it again");
    let replicas = watch.view.plan.as_ref().map_or(u32::MAX, |plan| plan.replicas);
    ensure!(replica < replicas, "{name} has {}, numbered from 0", output::count(replicas, "replica"));
    // No pod has the job's own name, so this only shows now whether the permission is missing.
    if let Err(error) = cluster.answer(cluster.api::<Pod>().portforward(name, &[port])).await? {
        ensure!(!is_refusal(&error), cluster.explain(&error));
    }
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, local)).await;
    let listener =
        listener.with_context(|| format!("cannot use port {local} here; `:{port}` takes a free one"))?;
    output::print(format!(
        "Forwarding from {} to port {port} of replica {replica}\n",
        listener.local_addr()?
    ))?;

    let mut connections = FuturesUnordered::new();
    while !watch.view.is_finished() {
        tokio::select! {
            accepted = listener.accept() => {
                let (client, _) = accepted.context("cannot accept a connection")?;
                // An init container that stays may serve before the trainer has started.
                match watch.view.replica(replica).filter(|pod| pod.node.is_some() && !pod.is_finished) {
                    Some(pod) => connections.push(forward(cluster, pod.name.clone(), port, client)),
                    None => output::note(format_args!("replica {replica} has no pod now: try again soon")),
                }
            }
            Some(ended) = connections.next() => ended.unwrap_or_else(output::note),
            changed = watch.changed() => changed?,
        }
    }
    output::note(format_args!("{name} has finished"));
    Ok(())
}

async fn forward(cluster: &Connection, pod: Arc<str>, port: u16, mut client: TcpStream) -> Result<()> {
    let mut forwarder = cluster.send(cluster.api::<Pod>().portforward(&pod, &[port])).await?;
    let streams = forwarder.take_stream(port).zip(forwarder.take_error(port));
    let (mut server, complaint) = streams.context("the pod's port was not opened")?;
    // Either side may hang up at any time, which is no error.
    let _ = tokio::io::copy_bidirectional(&mut client, &mut server).await;
    forwarder.abort();
    let is_unanswered = complaint.await.is_some_and(|complaint| complaint.contains("connection refused"));
    ensure!(!is_unanswered, "nothing listens on port {port} in pod {pod}");
    Ok(())
}
