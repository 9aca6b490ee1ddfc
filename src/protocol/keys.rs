//! The key pair that a job's agents share.

/// A self-signed certificate and its key, as PEM. Holding it is what makes a peer one of the job's.
#[derive(Clone)]
pub struct Keys {
    pub certificate: String,
    pub key: String,
}

impl Keys {
    /// The name in every job's certificate.
    pub const NAME: &str = "muster-agent";

    pub fn generate() -> Result<Self, rcgen::Error> {
        // The default, P-384, makes each handshake ten times the work.
        let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
        let certificate = rcgen::CertificateParams::new([Self::NAME.to_owned()])?.self_signed(&key)?;
        Ok(Self { certificate: certificate.pem(), key: key.serialize_pem() })
    }
}
