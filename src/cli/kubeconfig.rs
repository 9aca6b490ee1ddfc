//! A kubeconfig's context as a client's settings.
//!
//! kube has a function for this, but it also chooses the proxy, and fails on a `NO_PROXY` with a stray comma.

use anyhow::{Context, Result};
use kube::Config;
use kube::config::{AuthInfo, ExecAuthCluster, Kubeconfig};
use tokio_rustls::rustls::pki_types::CertificateDer;
use tokio_rustls::rustls::pki_types::pem::PemObject;

/// The settings with no proxy yet, and the cluster's `proxy-url`.
pub fn load(file: Kubeconfig, context: Option<&str>) -> Result<(Config, Option<String>)> {
    let name = context.or(file.current_context.as_deref()).context("there is no current context")?;
    let context = file.contexts.into_iter().find(|named| named.name == name).and_then(|named| named.context);
    let context = context.with_context(|| format!("there is no context {name}"))?;
    let cluster = file.clusters.into_iter().find(|named| named.name == context.cluster);
    let cluster = cluster.and_then(|named| named.cluster);
    let cluster = cluster.with_context(|| format!("there is no cluster {}", context.cluster))?;
    let user = file.auth_infos.into_iter().find(|named| Some(&named.name) == context.user.as_ref());
    let mut user: AuthInfo = user.and_then(|named| named.auth_info).unwrap_or_default();

    // This reads the certificate authority, from a file or from the kubeconfig itself.
    let details = ExecAuthCluster::try_from(&cluster)?;
    let server = cluster.server.context("the cluster has no server")?;
    let mut config = Config::new(server.parse().with_context(|| format!("the server {server} is no URL"))?);
    config.root_cert = details.certificate_authority_data.as_deref().map(certificates).transpose()?;
    config.accept_invalid_certs = cluster.insecure_skip_tls_verify.unwrap_or(false);
    config.disable_compression = cluster.disable_compression.unwrap_or(false);
    config.tls_server_name = cluster.tls_server_name;
    config.default_namespace = context.namespace.unwrap_or("default".into());
    if let Some(plugin) = user.exec.as_mut().filter(|plugin| plugin.provide_cluster_info) {
        plugin.cluster = Some(details);
    }
    config.auth_info = user;
    Ok((config, cluster.proxy_url))
}

fn certificates(pem: &[u8]) -> Result<Vec<Vec<u8>>> {
    let read = CertificateDer::pem_slice_iter(pem).map(|certificate| Ok(certificate?.to_vec()));
    read.collect::<Result<_>>().context("the certificate authority is not in PEM")
}
