//! `muster exec`: a command or a shell in a rank's pod, with that rank's variables and folder.

mod terminal;

use std::io::{self, IsTerminal};

use anyhow::{Context, Result, bail, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Status;
use kube::api::{AttachParams, AttachedProcess};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};

use self::terminal::RawMode;
use super::job::Handle;
use super::label::{Labels, copy_labelled};
use super::signals::{self, Signals};
use super::target::Name;
use super::{cluster, output};
use crate::api::MAIN_CONTAINER;
use crate::client::{JobView, PodView, failure_code};
use crate::protocol::{AGENT, EXEC_COMMAND, Layout};

const CONCURRENT_RANKS: usize = 32;
const BUFFER_BYTES: usize = 64 << 10;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    job: Name,
    /// The rank whose variables and folder to use
    #[arg(long, value_name = "N", default_value_t = 0)]
    rank: u32,
    /// Run it once for every rank, with no input, and label its lines
    #[arg(long, conflicts_with = "rank", requires = "command")]
    all: bool,
    /// What to run [default: bash, or sh]
    #[arg(last = true)]
    command: Vec<String>,
}

pub async fn run(options: &Options, cluster: &cluster::Options) -> Result<u8> {
    let job = options.job.find(cluster).await?;
    let view = job.get_with_started_pods().await?;
    let plan = view.plan.as_ref().context("the job's spec is not valid, so its ranks are not known")?;
    let ranks = output::count(plan.processes, "rank");
    ensure!(options.rank < plan.processes, "{} has {ranks}, numbered from 0", view.name);
    let exec = Exec { job: &job, view: &view, layout: plan.layout(), command: &options.command };
    if !options.all {
        return exec.run_attached(options.rank).await;
    }
    let codes =
        stream::iter(0..plan.processes).map(async |rank| anyhow::Ok((rank, exec.run_labelled(rank).await?)));
    let mut failed: Vec<_> = codes.buffer_unordered(CONCURRENT_RANKS).try_collect().await?;
    failed.retain(|(_, code)| *code != 0);
    failed.sort_unstable();
    let Some((_, code)) = failed.first() else { return Ok(0) };
    let failed = crate::protocol::ranges(&Vec::from_iter(failed.iter().map(|(rank, _)| *rank)));
    output::note(format_args!("it failed for these of the {ranks}: {failed}"));
    Ok(*code)
}

/// A command, and the job in whose pods it runs.
struct Exec<'a> {
    job: &'a Handle,
    view: &'a JobView,
    layout: Layout,
    command: &'a [String],
}

impl Exec<'_> {
    fn pod(&self, rank: u32) -> Result<&PodView> {
        let (name, replica) = (&self.view.name, self.layout.replica_of(rank));
        let pod = self.view.running_pod(replica);
        pod.with_context(|| {
            format!("replica {replica} of {name} is not running: `muster status {name}` says why")
        })
    }

    async fn start(&self, rank: u32, streams: AttachParams) -> Result<kube::Result<AttachedProcess>> {
        let pod = self.pod(rank)?;
        let words = match (pod.has_agent, self.command) {
            (true, command) => [&[AGENT.into(), EXEC_COMMAND.into(), rank.to_string()], command].concat(),
            // With no agent, the container's variables are the rank's.
            (false, []) => vec!["sh".into()],
            (false, command) => command.to_vec(),
        };
        let streams = streams.container(MAIN_CONTAINER).max_stdin_buf_size(BUFFER_BYTES);
        let (cluster, streams) = (&self.job.cluster, streams.max_stdout_buf_size(BUFFER_BYTES));
        cluster.answer(cluster.api::<Pod>().exec(&pod.name, words, &streams)).await
    }

    /// Runs the command for one rank, with our own input and output.
    async fn run_attached(&self, rank: u32) -> Result<u8> {
        let has_terminal = io::stdin().is_terminal() && io::stdout().is_terminal();
        let streams = AttachParams::default().stdin(true).tty(has_terminal).stderr(!has_terminal);
        let mut process =
            self.start(rank, streams).await?.map_err(|error| self.job.cluster.explain(&error))?;
        let mut signals = Signals::catch()?;
        let _raw_mode = has_terminal.then(RawMode::enter).transpose()?;
        if let Some(sizes) = process.terminal_size() {
            tokio::spawn(terminal::report_sizes(sizes));
        }
        if let Some(mut input) = process.stdin() {
            tokio::spawn(async move {
                let _ = tokio::io::copy(&mut tokio::io::stdin(), &mut input).await;
                input.shutdown().await
            });
        }
        let (out, err) =
            (copy(process.stdout(), tokio::io::stdout()), copy(process.stderr(), tokio::io::stderr()));
        tokio::select! {
            copied = async { tokio::try_join!(out, err) } => copied?,
            signal = signals.next() => return Ok(signals::exit_code(signal)),
        };
        exit_code(&mut process).await
    }

    /// Runs the command for one rank of many. Only a refusal is an error, since it would hold for them all.
    async fn run_labelled(&self, rank: u32) -> Result<u8> {
        let give_up = |error: anyhow::Error| {
            output::note(format_args!("rank {rank}: {error:#}"));
            1
        };
        let mut process = match self.start(rank, AttachParams::default()).await {
            Ok(Ok(process)) => process,
            Ok(Err(error)) if cluster::is_refusal(&error) => return Err(self.job.cluster.explain(&error)),
            Ok(Err(error)) => return Ok(give_up(self.job.cluster.explain(&error))),
            Err(error) => return Ok(give_up(error)),
        };
        let label = |labels: Labels| labels.label(Some(rank), 0);
        tokio::try_join!(
            copy_labelled(process.stdout(), label(Labels::on(&io::stdout())), io::stdout()),
            copy_labelled(process.stderr(), label(Labels::on(&io::stderr())), io::stderr()),
        )?;
        Ok(exit_code(&mut process).await.unwrap_or_else(give_up))
    }
}

async fn copy(from: Option<impl AsyncRead + Unpin>, mut to: impl AsyncWrite + Unpin) -> io::Result<u64> {
    let Some(mut from) = from else { return Ok(0) };
    tokio::io::copy(&mut from, &mut to).await
}

async fn exit_code(process: &mut AttachedProcess) -> Result<u8> {
    let ending = process.take_status().context("the command has no exit status")?.await;
    let Status { status, details, message, .. } = ending.context("the connection to the pod was lost")?;
    let causes = details.and_then(|details| details.causes).unwrap_or_default();
    match causes.into_iter().find(|cause| cause.reason.as_deref() == Some("ExitCode")) {
        Some(cause) => Ok(failure_code(cause.message.and_then(|code| code.parse().ok()))),
        None if status.as_deref() == Some("Success") => Ok(0),
        None => bail!("cannot run the command: {}", message.unwrap_or_default()),
    }
}
