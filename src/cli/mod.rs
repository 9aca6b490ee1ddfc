//! The `muster` command: a file per subcommand.

mod cluster;
mod crd;
mod site;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};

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
    /// Run the controller, in a cluster or against a kubeconfig
    Operator(crate::operator::Options),
    /// Print the CustomResourceDefinition
    Crd,
}

pub fn main() -> ExitCode {
    let cli = Cli::parse();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    match runtime.map_err(Into::into).and_then(|runtime| runtime.block_on(dispatch(cli))) {
        Ok(code) => code,
        Err(error) => {
            let _ = writeln!(io::stderr(), "error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

async fn dispatch(Cli { command, cluster }: Cli) -> Result<ExitCode> {
    match command {
        Command::Operator(options) => {
            let site = site::read(options.site.as_deref())?;
            crate::operator::run(options, site, cluster.config().await?).await?;
        }
        Command::Crd => crd::run()?,
    }
    Ok(ExitCode::SUCCESS)
}
