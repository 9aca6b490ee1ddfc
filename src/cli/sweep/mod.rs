//! One sweep in a cluster, and what the commands for jobs do with it.

pub mod screen;

use std::io;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures::StreamExt;
use futures::stream::LocalBoxStream;
use kube::api::Patch;
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{self, watch_object};
use serde_json::Value;

use super::cluster::{Connection, Outage, by_us};
use super::output::{self, Format};
use crate::api::SWEEP_LABEL;
use crate::client::{Job, JobView, Pods, SweepView};
use crate::stored::{StoredJob, StoredSweep};

/// The trials' steps are not watched, so `status --watch` asks for them this often.
const REDRAW_INTERVAL: Duration = Duration::from_secs(5);

/// Where a sweep is.
pub struct Handle {
    pub name: String,
    pub cluster: Connection,
}

impl Handle {
    pub async fn get(&self) -> Result<SweepView> {
        let found = self.cluster.send(self.cluster.api::<StoredSweep>().get_opt(&self.name)).await?;
        let Self { name, cluster } = self;
        SweepView::new(
            &found.with_context(|| format!("there is no sweep {name} in namespace {}", cluster.namespace))?,
        )
    }

    pub async fn watch(&self) -> Result<Watch<'_>> {
        let changes =
            watch_object(self.cluster.api::<StoredSweep>(), &self.name).default_backoff().boxed_local();
        Ok(Watch { handle: self, view: self.get().await?, changes, outage: Outage::default() })
    }

    pub async fn patch(&self, patch: Value) -> Result<()> {
        self.cluster
            .send(self.cluster.api::<StoredSweep>().patch(&self.name, &by_us(), &Patch::Merge(patch)))
            .await?;
        Ok(())
    }

    /// `muster status`.
    pub async fn show(&self, format: Format, keeps_watching: bool) -> Result<()> {
        let is_live = keeps_watching && format == Format::Text && output::is_screen(&io::stdout());
        let (mut watch, mut shown) = (self.watch().await?, String::new());
        loop {
            let view = &mut watch.view;
            let text = match format {
                Format::Json => format!("{:#}\n", screen::facts(view)),
                Format::Text => {
                    let jobs = self.trial_jobs(view).await?;
                    view.set_jobs(jobs);
                    screen::draw(view)
                }
            };
            if text != shown {
                let gap = if shown.is_empty() || format == Format::Json { "" } else { "---\n" };
                output::print(if is_live { output::CLEAR_SCREEN } else { gap })?;
                output::print_styled(&text)?;
                shown = text;
            }
            if view.is_finished() || !keeps_watching {
                return Ok(());
            }
            tokio::time::timeout(REDRAW_INTERVAL, watch.changed()).await.unwrap_or(Ok(()))?;
        }
    }

    /// The trials' jobs, if any trial is under way. One whose status cannot be read is left out.
    async fn trial_jobs(&self, view: &SweepView) -> Result<Vec<JobView>> {
        if view.status.running == 0 {
            return Ok(Vec::new());
        }
        let job_view =
            |stored: StoredJob| Some(JobView::new(&Job::read_without_plan(&stored).ok()?, &Pods::default()));
        self.cluster.list(&self.cluster.api(), &format!("{SWEEP_LABEL}={}", self.name), job_view).await
    }

    /// Says what becomes of each trial, and prints them all at the end.
    pub async fn follow(&self) -> Result<u8> {
        let (mut watch, mut known) = (self.watch().await?, Vec::new());
        loop {
            screen::news(&known, &watch.view).iter().for_each(output::note);
            if watch.view.is_finished() {
                break;
            }
            known.clone_from(&watch.view.status.trials);
            watch.changed().await?;
        }
        output::print_styled(screen::draw(&watch.view))?;
        Ok(watch.view.exit_code())
    }
}

/// A view that follows the cluster, through outages of the API server too.
pub struct Watch<'a> {
    handle: &'a Handle,
    pub view: SweepView,
    changes: LocalBoxStream<'static, watcher::Result<Option<StoredSweep>>>,
    outage: Outage,
}

impl Watch<'_> {
    /// Waits for news. Dropping the future loses none.
    pub async fn changed(&mut self) -> Result<()> {
        match self.changes.next().await.context("the watch ended")? {
            Ok(None) => bail!("the sweep {} was deleted", self.handle.name),
            Ok(Some(stored)) => (self.view, self.outage) = (SweepView::new(&stored)?, Outage::default()),
            Err(error) => self.outage.tolerate(error, &self.handle.cluster)?,
        }
        Ok(())
    }
}
