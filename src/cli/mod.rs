//! The `muster` command: a file per subcommand.

mod cluster;
mod concerns;
mod convert;
mod exec;
mod job;
mod kubeconfig;
mod label;
mod list;
mod logs;
mod manifest;
mod output;
mod parameters;
mod plot;
mod port_forward;
mod proxy;
mod render;
mod resize;
mod restart;
mod run;
mod setting;
mod signals;
mod stacks;
mod status;
mod submit;
mod suspend;
mod sweep;
mod target;
mod validate;
mod wait;

use std::io;
use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use self::target::{AnyName, Name};

/// Distributed training on Kubernetes.
#[derive(Parser)]
#[command(name = "muster", version, max_term_width = 110)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    cluster: cluster::Options,
}

#[derive(Subcommand)]
enum Command {
    /// List every problem in some manifests, with no cluster
    Validate(manifest::Options),
    /// Print the objects or the commands that a job would become, with no cluster
    Render(render::Options),
    /// Run a job or a sweep on this machine, with no cluster and no image
    Run(run::Options),
    /// Create a job or a sweep under a fresh name, with this folder's code if you like
    Submit(submit::Options),
    /// List the jobs and sweeps, newest first, with their progress and the hyperparameters that differ
    List(list::Options),
    /// Show what a job or a sweep is doing, and why
    Status(status::Options),
    /// Print the output of all of a job's replicas
    Logs(logs::Options),
    /// Show where each rank is in its code, with equal stacks grouped
    Stacks(stacks::Options),
    /// Run a command or a shell with a rank's variables and folder
    Exec(exec::Options),
    /// Reach a port of a replica from this machine, through its restarts
    PortForward(port_forward::Options),
    /// Wait for jobs or sweeps to end, and exit as they did
    Wait(wait::Options),
    /// Change how many replicas a job has, within its run
    Resize(resize::Options),
    /// Replace a job's pods at no charge, or run a finished job again
    Restart(Name),
    /// Stop the pods of a job or a sweep, and keep it
    Suspend(AnyName),
    /// Start a suspended job or sweep again
    Resume(AnyName),
    /// Print a PyTorchJob, MPIJob, TrainJob or JobSet as a TrainingJob, or a W&B sweep as a TrainingSweep
    Convert(convert::Options),
    /// Run the controller, in a cluster or against a kubeconfig
    Operator(crate::operator::Options),
    /// Print a CustomResourceDefinition
    Crd {
        #[arg(default_value = "trainingjobs")]
        resource: Resource,
    },
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Resource {
    Trainingjobs,
    Trainingsweeps,
}

/// Runs the command line.
pub fn main() -> ExitCode {
    let as_plugin =
        std::env::args_os().next().is_some_and(|path| Path::new(&path).ends_with("kubectl-muster"));
    let matches = Cli::command().bin_name(if as_plugin { "kubectl muster" } else { "muster" }).get_matches();
    let cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let run = |runtime: tokio::runtime::Runtime| {
        let result = runtime.block_on(dispatch(cli));
        // Dropping it would wait for a read of standard input.
        runtime.shutdown_background();
        result
    };
    match runtime.map_err(Into::into).and_then(run) {
        Ok(code) => code.into(),
        // The reader has what it wanted, as after `| head`.
        Err(error) if is_closed_pipe(&error) => ExitCode::SUCCESS,
        Err(error) => {
            output::print_message(output::BAD, "error", format_args!("{error:#}"));
            ExitCode::FAILURE
        }
    }
}

/// Only a bare error counts: one with context comes from a file or a socket.
fn is_closed_pipe(error: &anyhow::Error) -> bool {
    let outermost = error.chain().next().and_then(|error| error.downcast_ref::<io::Error>());
    outermost.is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

/// Gives the exit status.
async fn dispatch(Cli { command, cluster }: Cli) -> Result<u8> {
    let namespace = cluster.namespace.as_deref();
    match command {
        Command::Validate(options) => return validate::run(&options, namespace),
        Command::Render(options) => render::run(&options, namespace)?,
        Command::Run(options) => return run::run(&options).await,
        Command::Submit(options) => return submit::run(&options, &cluster).await,
        Command::List(options) => list::run(&options, &cluster).await?,
        Command::Exec(options) => return exec::run(&options, &cluster).await,
        Command::PortForward(options) => port_forward::run(&options, &cluster).await?,
        Command::Convert(options) => convert::run(&options)?,
        Command::Status(options) => status::run(&options, &cluster).await?,
        Command::Logs(options) => logs::run(&options, &cluster).await?,
        Command::Stacks(options) => stacks::run(&options, &cluster).await?,
        Command::Wait(options) => return wait::run(&options, &cluster).await,
        Command::Resize(options) => resize::run(&options, &cluster).await?,
        Command::Restart(name) => restart::run(&name.find(&cluster).await?).await?,
        Command::Suspend(name) => suspend::run(&name.find(&cluster).await?, true).await?,
        Command::Resume(name) => suspend::run(&name.find(&cluster).await?, false).await?,
        Command::Operator(options) => {
            let site = manifest::read_site(options.site.as_deref())?;
            crate::operator::run(options, site, cluster.config()?).await?;
        }
        Command::Crd { resource } => output::print(serde_saphyr::to_string(&match resource {
            Resource::Trainingjobs => crate::api::crd(),
            Resource::Trainingsweeps => crate::api::sweep_crd(),
        })?)?,
        Command::Completions { shell } => {
            // Given standard output itself, clap would panic on a closed pipe.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "muster", &mut script);
            output::print(script)?;
        }
    }
    Ok(0)
}
