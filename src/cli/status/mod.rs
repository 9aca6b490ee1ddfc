//! `muster status`: one screen that says what a job is doing, and why.

mod advice;
mod failures;
mod ranks;
mod screen;
pub mod training;

use std::io;
use std::time::Duration;

use anyhow::{Result, ensure};
use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};

use super::job::View;
use super::output::{self, CLEAR_SCREEN, Format};
use super::target::{AnyName, Target};
use super::{cluster, stacks};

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
        let view = job.get_with_started_pods().await?;
        let stacks = stacks::fetch(&job, &view).await?;
        return Ok(match options.output {
            Format::Text => output::print_styled(ranks::draw(&stacks)),
            Format::Json => output::print_json(ranks::facts(&stacks, &view)),
        }?);
    }
    let show = |view: &View| match options.output {
        Format::Text if options.failures => {
            output::print_styled(failures::whole(view, Timestamp::now().as_second()))
        }
        Format::Json if options.failures => output::print_json(&view.status().failures),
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

/// The phase in its colour, and the reason for it.
pub fn phase_and_message(view: &View) -> (String, &str) {
    let message = match (view.phase(), view.status().phase) {
        (Some(_), _) => &view.status().message,
        (None, None) => "The operator has not seen this job yet",
        (None, Some(_)) => "The operator has not seen the last change yet",
    };
    (output::phase(view.phase()), message)
}

fn facts(view: &View) -> Value {
    let mut status = json!(view.status());
    if let Value::Object(fields) = &mut status {
        fields.remove("progress");
    }
    let replicas = view.gang().into_iter().map(|pod| {
        let (state, detail) = screen::state(pod);
        json!({"replica": pod.replica, "pod": pod.name, "node": pod.node, "state": state, "detail": detail})
    });
    json!({
        "name": view.name,
        "namespace": view.namespace,
        "status": status,
        "command": screen::command(view),
        "replicas": replicas.collect::<Value>(),
        "next": advice::next(view),
    })
}
