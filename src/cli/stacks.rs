//! `muster stacks`: where every rank is, with equal stacks grouped.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use k8s_openapi::api::core::v1::Pod;
use kube::api::AttachParams;
use tokio::io::{AsyncRead, AsyncReadExt};

use super::cluster;
use super::job::Handle;
use super::output::{self, FAINT, Format, STRONG, WARNING, paint, printable};
use super::target::Name;
use crate::api::MAIN_CONTAINER;
use crate::client::JobView;
use crate::protocol::{AGENT, Group, STACKS_COMMAND, Stacks, ranges};

/// The leader itself waits 10 s for the other agents.
const PATIENCE: Duration = Duration::from_secs(30);
const MAX_ANSWER: u64 = 64 << 20;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    job: Name,
    /// What to print
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: Format,
}

pub async fn run(options: &Options, cluster: &cluster::Options) -> Result<()> {
    let job = options.job.find(cluster).await?;
    let stacks = fetch(&job).await?.stacks;
    Ok(match options.output {
        Format::Text => output::print_styled(draw(&stacks)),
        Format::Json => output::print_json(&stacks),
    }?)
}

/// The job with its ranks' stacks, for which the leader asks every agent.
pub async fn fetch(job: &Handle) -> Result<JobView> {
    let view = job.get_with_started_pods().await?;
    let name = &view.name;
    let no_ranks = || anyhow!("{name} has no running ranks: `muster status {name}` says why");
    let leader = view.running_pod(0).ok_or_else(no_ranks)?;
    if !leader.has_agent {
        bail!("{name} runs without the agent, which is what reads the ranks: see launcher.agent");
    }
    let answer = tokio::time::timeout(PATIENCE, ask(job, &leader.name)).await;
    let (json, complaint) =
        answer.map_err(|_| anyhow!("pod {} does not answer: check its node", leader.name))??;
    match serde_json::from_slice::<Stacks>(&json) {
        Ok(stacks) if stacks == Stacks::default() => Err(no_ranks()),
        Ok(stacks) => Ok(view.with_stacks(stacks)),
        Err(_) => {
            bail!("pod {} gave no stacks: {}", leader.name, complaint.trim_start_matches("muster: ").trim())
        }
    }
}

/// The command's output and its errors.
async fn ask(job: &Handle, pod: &str) -> Result<(Vec<u8>, String)> {
    let request = AttachParams::default().container(MAIN_CONTAINER).max_stdout_buf_size(64 << 10);
    let mut process =
        job.cluster.send(job.cluster.api::<Pod>().exec(pod, [AGENT, STACKS_COMMAND], &request)).await?;
    let (json, complaint) = tokio::try_join!(read(process.stdout()), read(process.stderr()))?;
    Ok((json, String::from_utf8_lossy(&complaint).into()))
}

async fn read(stream: Option<impl AsyncRead + Unpin>) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    stream.context("the command has no output")?.take(MAX_ANSWER).read_to_end(&mut bytes).await?;
    Ok(bytes)
}

fn draw(stacks: &Stacks) -> String {
    let silent = (!stacks.unanswered.is_empty()).then(|| {
        paint(WARNING, format_args!("No answer from replicas {}", ranges(&stacks.unanswered))) + "\n"
    });
    Vec::from_iter(silent.into_iter().chain(stacks.groups.iter().map(draw_group))).join("\n")
}

fn draw_group(group: &Group) -> String {
    let count = if group.ranks.len() > 2 { format!(" ({})", group.ranks.len()) } else { String::new() };
    let mut text = paint(STRONG, group.members()) + &count + "\n";
    if let Some(note) = &group.stack.note {
        text += &format!("  {}\n", paint(WARNING, printable(note)));
    }
    for frame in &group.stack.frames {
        let line = printable(&frame.to_string());
        text += &format!("  {}\n", if frame.library { paint(FAINT, line) } else { line });
    }
    text
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_thousand_ranks_take_a_few_lines_and_their_text_stays_text() {
        let ranks = |ranks: Vec<u32>| Vec::from_iter(ranks.into_iter().map(|rank| json!({"rank": rank})));
        let stacks = json!({"unanswered": [3, 4], "groups": [
            {"ranks": ranks(vec![17]), "note": "stopped", "frames": [{"function": "\u{1b}[2J", "file": "a.py", "line": 9}]},
            {"ranks": ranks((0..1000).filter(|rank| *rank != 17).collect()), "note": "exited with code 0"},
        ]});
        let expected = r"No answer from replicas 3-4

rank 17
  stopped
  \u{1b}[2J (a.py:9)

ranks 0-16,18-999 (999)
  exited with code 0
";
        let drawn = draw(&serde_json::from_value(stacks).unwrap());
        assert_eq!(anstream::adapter::strip_str(&drawn).to_string(), expected);
    }
}
