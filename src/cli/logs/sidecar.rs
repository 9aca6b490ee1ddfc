//! `muster logs --failed`, for a sidecar that is failing now.

use std::io::{self, Write};

use anyhow::Result;
use kube::api::LogParams;

use super::reader::{self, Reader};
use super::{Filter, Printer};
use crate::cli::job::{Handle, View};
use crate::cli::label::RankOutput;
use crate::cli::output::{self, printable};
use crate::lifecycle::{Pod, SidecarExit, seconds};

/// The sidecar that failed last, unless the status has a later failure.
pub fn failing(view: &View) -> Option<(&Pod, &SidecarExit)> {
    let pods = view.gang().into_iter().filter(|pod| !pod.is_deleted() && !pod.has_ended());
    let exits = pods.filter_map(|pod| Some((pod, pod.failing_sidecar()?)));
    let recorded = view.status().failures.last().and_then(|failure| seconds(&failure.time));
    exits.max_by_key(|(_, exit)| exit.time).filter(|(_, exit)| Some(exit.time) > recorded)
}

pub async fn print(filter: &Filter, job: &Handle, view: &View, pod: &Pod, exit: &SidecarExit) -> Result<()> {
    output::note(format!("the sidecar {} of pod {} exited with code {}", exit.name, pod.name, exit.code));
    let printer = Printer { ranks: RankOutput::Mixed, ..Printer::new(filter, view, None, None)? };
    let request = LogParams {
        container: Some(exit.name.clone()),
        previous: !exit.is_down,
        tail_lines: filter.tail.map(Into::into),
        ..LogParams::default()
    };
    let mut log = match Reader::open(job, pod, request).await {
        Ok(log) => log,
        Err(error) => {
            reader::report_unreadable(job, pod.replica, &error)?;
            return Ok(output::print(
                exit.last_lines.lines().map(|line| printable(line) + "\n").collect::<String>(),
            )?);
        }
    };
    let mut out = io::stdout();
    while let Some(line) = log.next().await? {
        printer.write(&mut out, pod.replica, &line)?;
    }
    Ok(out.flush()?)
}
