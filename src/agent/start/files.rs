//! The files that the orders name.

use std::fs;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result};

use crate::agent::output::last_lines;
use crate::agent::pod::{Settings, create_parent};
use crate::protocol::{Facts, Failure};

/// Clears away what the start before left, if there was one, and writes this start's files.
pub fn prepare(settings: &Settings, facts: &Facts, is_restart: bool) -> Result<()> {
    let work = &settings.orders.work;
    if is_restart {
        work.leftovers.iter().for_each(|leftover| clear(&settings.path(leftover)));
    }
    if let Some(path) = &work.failure_file {
        fs::remove_file(path.render(facts)?).ok();
    }
    for folder in &work.folders {
        let folder = folder.render(facts)?;
        fs::create_dir_all(&folder).with_context(|| format!("cannot create {folder}"))?;
    }
    for file in &work.files {
        let (path, content) = (file.path.render(facts)?, file.content.render(facts)?);
        write(Path::new(&path), &content).with_context(|| format!("cannot write {path}"))?;
    }
    Ok(())
}

pub fn read_failure_file(settings: &Settings, facts: &Facts) -> Option<String> {
    let path = settings.orders.work.failure_file.as_ref()?.render(facts).ok()?;
    // Opening a pipe could block for ever.
    let file = Path::new(&path).is_file().then(|| fs::File::open(path))?.ok()?;
    let mut start = Vec::new();
    file.take(Failure::MAX_MESSAGE as u64).read_to_end(&mut start).ok()?;
    Some(last_lines(&start)).filter(|message| !message.is_empty())
}

fn write(path: &Path, content: &str) -> io::Result<()> {
    create_parent(path)?;
    // It must be a regular file, even where the image has a link.
    fs::remove_file(path).ok();
    fs::write(path, content)
}

/// Deletes a file or empties a folder, as far as it may. It follows no link.
fn clear(path: &Path) {
    if !path.symlink_metadata().is_ok_and(|found| found.is_dir()) {
        fs::remove_file(path).ok();
        return;
    }
    for entry in fs::read_dir(path).into_iter().flatten().flatten() {
        fs::remove_file(entry.path()).or_else(|_| fs::remove_dir_all(entry.path())).ok();
    }
}
