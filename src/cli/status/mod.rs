//! `muster status`: one screen that says what a job is doing, and why.

mod failures;
mod ranks;
mod screen;
pub mod training;

use std::io;
use std::time::Duration;

use anyhow::{Result, ensure};
use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};

use super::output::{self, CLEAR_SCREEN, Format};
use super::target::{AnyName, Target};
use super::{cluster, stacks};
use crate::client::{JobView, PodView};

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    target: AnyName,
    /// Keep it up to date until the job ends
    #[arg(short, long)]
    watch: bool,
    /// List each rank's state, step and place, and the age of its last output
    #[arg(long, conflicts_with_all = ["watch", "failures"])]
    ranks: bool,
    /// Print each kept failure, whole
    #[arg(long, conflicts_with = "watch")]
    failures: bool,
    /// What to print
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: Format,
}

pub async fn run(options: &Options, cluster: &cluster::Options) -> Result<()> {
    let job = match options.target.find(cluster).await? {
        Target::Job(job) => job,
        Target::Sweep(sweep) => {
            ensure!(
                !options.ranks && !options.failures,
                "this is for one job: name a trial, such as {}-1",
                sweep.name
            );
            return sweep.show(options.output, options.watch).await;
        }
    };
    if options.ranks {
        let view = stacks::fetch(&job).await?;
        return Ok(match options.output {
            Format::Text => output::print_styled(ranks::draw(&view.ranks)),
            Format::Json => output::print_json(&view.ranks),
        }?);
    }
    let show = |view: &JobView| match options.output {
        Format::Text if options.failures => {
            output::print_styled(failures::whole(view, Timestamp::now().as_second()))
        }
        Format::Json if options.failures => output::print_json(&view.status.failures),
        Format::Text => output::print_styled(screen::draw(view, Timestamp::now().as_second())),
        Format::Json => output::print_json(facts(view)),
    };
    if !options.watch {
        return Ok(show(&job.get_with_pods().await?)?);
    }
    let live = options.output == Format::Text && output::is_screen(&io::stdout());
    let mut watch = job.watch(true).await?;
    let mut shown = Value::Null;
    loop {
        let view = &watch.view;
        if live {
            output::print(CLEAR_SCREEN)?;
            show(view)?;
        } else if let now = facts(view)
            && now != shown
        {
            let gap = if shown.is_null() || options.output == Format::Json { "" } else { "---\n" };
            output::print(gap)?;
            show(view)?;
            shown = now;
        }
        if view.is_finished() {
            return Ok(());
        }
        // Redraw at most once a second, however large the gang.
        let gather = async {
            while !watch.view.is_finished() {
                watch.changed().await?;
            }
            anyhow::Ok(())
        };
        tokio::time::timeout(Duration::from_secs(1), gather).await.unwrap_or(Ok(()))?;
    }
}

/// The part of the view that `-o json` prints.
fn facts(view: &JobView) -> Value {
    let replica = |PodView { replica, name, node, state, detail, .. }: &PodView| json!({"replica": replica, "pod": name, "node": node, "state": state, "detail": detail});
    json!({
        "name": view.name,
        "namespace": view.namespace,
        "status": view.status,
        "command": view.command,
        "replicas": view.replicas.iter().map(replica).collect::<Value>(),
        "next": view.next,
    })
}
