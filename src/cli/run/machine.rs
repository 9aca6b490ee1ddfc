//! What a local run needs of this machine: the agent's program, addresses, ports and a scratch folder.

use std::fs;
use std::net::{Ipv4Addr, TcpListener};
use std::ops::Range;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process, waitpid};
use tempfile::TempDir;

use crate::plan::Plan;
use crate::process;
use crate::protocol::{CERTIFICATE_FILE, GIVEN, KEY_FILE, Keys};

const AGENT: &str = "muster-agent";
/// Ray refuses to start on a port that it keeps for its workers, which are 10002 to 19999. Higher ports than these may be
/// handed out by the kernel before the job binds them.
const PORTS: Range<u16> = 20_000..29_000;

/// Dropping it ends every process of the run, and removes the folder.
pub struct Machine {
    pub agent: PathBuf,
    /// A loopback address for each replica.
    pub addresses: Vec<String>,
    /// The agents' coordination port, and their status port.
    pub ports: (u16, u16),
    /// Whether standard output is kept for the status, so that all of the ranks' goes to standard error.
    pub keeps_stdout: bool,
    folder: TempDir,
    /// Children that we did not start, such as the `tee` of a shell's `> >(tee log)`.
    inherited: Vec<Pid>,
}

impl Machine {
    pub fn prepare(plan: &Plan, keeps_stdout: bool) -> Result<Self> {
        let beside_us = std::env::current_exe().map(|path| path.with_file_name(AGENT));
        let agent = beside_us.ok().filter(|path| path.is_file()).unwrap_or_else(|| AGENT.into());
        // What a killed agent leaves behind then becomes ours to end.
        #[cfg(target_os = "linux")]
        rustix::process::set_child_subreaper(Some(getpid()))?;

        let first = Ipv4Addr::new(127, fastrand::u8(1..255), fastrand::u8(..254), 1).to_bits();
        let addresses =
            (0..plan.replicas).map(|replica| Ipv4Addr::from_bits(first + replica).to_string()).collect();
        let ranks_ports = u32::from(plan.container.port)..u32::from(plan.container.port) + plan.replicas;
        let port = loop {
            let port = free_ports(2)?;
            if [port, port + 1].iter().all(|port| !ranks_ports.contains(&u32::from(*port))) {
                break port;
            }
        };
        let private = PermissionsExt::from_mode(0o700);
        let folder = tempfile::Builder::new().prefix("muster-").permissions(private).tempdir();
        let folder = folder.context("cannot make a scratch folder: set TMPDIR")?;
        Ok(Self {
            agent,
            addresses,
            ports: (port, port + 1),
            keeps_stdout,
            folder,
            inherited: children().collect(),
        })
    }

    /// What stands for `/` in a replica's paths.
    pub fn root(&self, replica: u32) -> String {
        format!("{}/{replica}", self.folder.path().display())
    }

    /// Leaves a replica's folder as a new pod would find it.
    pub fn reset_folder(&self, replica: u32, keys: &Keys) -> Result<()> {
        let root = self.root(replica);
        let given = PathBuf::from(root.clone() + GIVEN);
        let _ = fs::remove_dir_all(&root);
        (fs::create_dir_all(&given))
            .and_then(|()| fs::write(given.join(CERTIFICATE_FILE), &keys.certificate))
            .and_then(|()| fs::write(given.join(KEY_FILE), &keys.key))
            .with_context(|| format!("cannot write in {root}"))
    }

    /// Each death hands the dead process's children to us, so this goes on until there are none.
    pub fn kill_processes(&self) {
        loop {
            let ours = children().filter(|child| !self.inherited.contains(child));
            let killed: Vec<_> = ours.filter(|child| kill_process(*child, Signal::KILL).is_ok()).collect();
            if killed.is_empty() {
                return;
            }
            for child in killed {
                let _ = waitpid(Some(child), WaitOptions::empty());
            }
        }
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        self.kill_processes();
    }
}

/// The first of some free ports in a row.
pub fn free_ports(count: u32) -> Result<u16> {
    let is_free = |port: u16| TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)).is_ok();
    let mut firsts = std::iter::repeat_with(|| fastrand::u16(PORTS)).take(100);
    firsts
        .find(|first| (*first..).take(count as usize).all(is_free))
        .with_context(|| format!("no port from {} to {} is free", PORTS.start, PORTS.end))
}

fn children() -> impl Iterator<Item = Pid> {
    process::all().into_iter().filter(|process| process.parent == Some(getpid())).map(|child| child.pid)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_never_gets_a_port_of_rays_workers() {
        fastrand::seed(1);
        assert!((0..20).all(|_| !(10_002..=19_999).contains(&free_ports(1).unwrap())));
    }
}
