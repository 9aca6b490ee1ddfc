//! `muster crd`.

use anyhow::Result;

pub fn run() -> Result<()> {
    Ok(super::output::print(serde_saphyr::to_string(&crate::api::crd())?)?)
}
