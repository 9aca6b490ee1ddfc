//! `muster logs --failed`, for a sidecar that is failing now.

use std::io::{self, Write};

use anyhow::Result;
use kube::api::LogParams;

use super::reader::{self, Reader};
use super::{Filter, Printer, print_kept_lines};
use crate::cli::job::Handle;
use crate::cli::label::RankOutput;
use crate::cli::output;
use crate::client::{FailingSidecar, JobView, PodView};

pub async fn print(
    filter: &Filter,
    job: &Handle,
    view: &JobView,
    pod: &PodView,
    sidecar: &FailingSidecar,
) -> Result<()> {
    let FailingSidecar { name, exit_code, is_down, last_lines, .. } = sidecar;
    output::note(format!("the sidecar {name} of pod {} exited with code {exit_code}", pod.name));
    let printer = Printer { ranks: RankOutput::Mixed, ..Printer::new(filter, view, None, None)? };
    let request = LogParams {
        container: Some(name.clone()),
        previous: !is_down,
        tail_lines: filter.tail.map(Into::into),
        ..LogParams::default()
    };
    let mut log = match Reader::open(job, pod, request).await {
        Ok(log) => log,
        Err(error) => {
            reader::report_unreadable(job, pod.replica, &error)?;
            return Ok(print_kept_lines(last_lines)?);
        }
    };
    let mut out = io::stdout();
    while let Some(line) = log.next().await? {
        printer.write(&mut out, pod.replica, &line)?;
    }
    Ok(out.flush()?)
}
