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
        let made = rcgen::generate_simple_self_signed([Self::NAME.to_owned()])?;
        Ok(Self { certificate: made.cert.pem(), key: made.signing_key.serialize_pem() })
    }
}
