//! `muster completions`.

use anyhow::Result;
use clap_complete::Shell;

pub fn run(shell: Shell, mut command: clap::Command) -> Result<()> {
    // Given standard output itself, clap would panic on a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, "muster", &mut script);
    Ok(super::output::print(script)?)
}
