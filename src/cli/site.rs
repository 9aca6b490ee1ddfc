//! The `--site` file: the operator's settings, as the chart writes them.

use std::path::Path;

use anyhow::{Context, Result};

use crate::plan::Site;

/// Reads the settings, or gives the defaults if there is no file.
pub fn read(path: Option<&Path>) -> Result<Site> {
    let Some(path) = path else { return Ok(Site::default()) };
    let context = || format!("cannot read the site settings in {}", path.display());
    let text = std::fs::read_to_string(path).with_context(context)?;
    let site: Option<Site> = serde_saphyr::from_str(&text).with_context(context)?;
    Ok(site.unwrap_or_default())
}
