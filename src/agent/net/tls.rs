//! Mutual TLS between the agents of one attempt.

use std::io;
use std::sync::Arc;

use anyhow::{Context, Result};
use ring::digest::{SHA256, digest};
use tokio::net::TcpStream;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::{self, ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::Socket;
use crate::protocol::Keys;

/// Both ends must hold the job's key. The gang's id is the application protocol, so that a handshake which
/// succeeds has found the right gang.
#[derive(Clone)]
pub struct Tls {
    acceptor: TlsAcceptor,
    connector: TlsConnector,
}

impl Tls {
    pub fn new(keys: &Keys, gang_id: &str) -> Result<Self> {
        let certificate = CertificateDer::from_pem_slice(keys.certificate.as_bytes())
            .context("the job's certificate is not valid")?;
        let key = PrivateKeyDer::from_pem_slice(keys.key.as_bytes()).context("the job's key is not valid")?;
        let mut roots = RootCertStore::empty();
        roots.add(certificate.clone())?;
        let roots = Arc::new(roots);
        #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds with no extra tools")]
        let mut provider = rustls::crypto::ring::default_provider();
        // The defaults, P-384 and SHA-384, would be most of a leader's work in greeting a large gang.
        provider.cipher_suites.retain(|suite| suite.suite() == rustls::CipherSuite::TLS13_AES_128_GCM_SHA256);
        provider.kx_groups.retain(|group| group.name() == rustls::NamedGroup::X25519);
        let provider = Arc::new(provider);
        let protocols = vec![digest(&SHA256, gang_id.as_bytes()).as_ref().to_vec()];

        let verifier =
            WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone()).build()?;
        let mut server = ServerConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_client_cert_verifier(verifier)
            .with_single_cert(vec![certificate.clone()], key.clone_key())?;
        server.alpn_protocols.clone_from(&protocols);
        server.send_tls13_tickets = 0;

        let mut client = ClientConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_root_certificates(roots)
            .with_client_auth_cert(vec![certificate], key)?;
        client.alpn_protocols = protocols;
        Ok(Self { acceptor: Arc::new(server).into(), connector: Arc::new(client).into() })
    }

    pub async fn accept(&self, stream: TcpStream) -> io::Result<Socket> {
        stream.set_nodelay(true)?;
        let stream = self.acceptor.accept(stream).await?;
        // A peer that names another attempt fails the handshake; one that names none does not.
        stream.get_ref().1.alpn_protocol().ok_or(io::ErrorKind::PermissionDenied)?;
        Ok(Box::new(stream))
    }

    pub async fn connect(&self, stream: TcpStream) -> io::Result<Socket> {
        stream.set_nodelay(true)?;
        let name = ServerName::try_from(Keys::NAME).map_err(io::Error::other)?;
        Ok(Box::new(self.connector.connect(name, stream).await?))
    }
}
