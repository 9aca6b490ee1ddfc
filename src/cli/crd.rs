//! `muster crd`.

use std::io::{self, Write};

use anyhow::Result;

pub fn run() -> Result<()> {
    Ok(io::stdout().write_all(serde_saphyr::to_string(&crate::api::crd())?.as_bytes())?)
}
