//! A standby: the next start's process of one rank, which has imported its libraries and waits.

use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::process::{ChildStdin, Stdio};

use rustix::process::{Pid, Signal, kill_process_group};
use tokio::sync::oneshot::error::TryRecvError;

use super::{Children, Exit, Role};
use crate::agent::python::STANDBY_VARIABLE;
use crate::protocol::{CHECKPOINT_VARIABLE, Command};

/// The variables that may change before the release, since no library keeps them as it is imported.
const LATE_VARIABLES: [&str; 3] = ["MASTER_ADDR", "MUSTER_RESTARTS", CHECKPOINT_VARIABLE];

/// Dropping it kills the process.
pub struct Standby {
    pub pid: Pid,
    command: Command,
    input: ChildStdin,
    /// Taken at the release. What it writes until then waits in the pipes.
    process: Option<(Exit, [OwnedFd; 2])>,
}

impl Standby {
    /// `piped` is the same command, with the pipes from its output.
    pub fn spawn(
        children: &Children,
        command: Command,
        (mut piped, pipes): (std::process::Command, [OwnedFd; 2]),
    ) -> io::Result<Self> {
        let (mut child, exit) =
            children.spawn(piped.env(STANDBY_VARIABLE, "1").stdin(Stdio::piped()), Role::Standby)?;
        let input = child.stdin.take().ok_or(io::ErrorKind::BrokenPipe)?;
        let standby = Self { pid: Pid::from_child(&child), command, input, process: Some((exit, pipes)) };
        rustix::io::ioctl_fionbio(&standby.input, true)?;
        Ok(standby)
    }

    pub fn is_waiting(&mut self) -> bool {
        self.process.as_mut().is_some_and(|(exit, _)| exit.try_recv() == Err(TryRecvError::Empty))
    }

    /// Lets it run as this command, unless it has died or was started as too different a one.
    pub fn release(
        mut self,
        children: &Children,
        wanted: &Command,
        role: Role,
    ) -> Option<(Exit, [OwnedFd; 2])> {
        let message = release_message(&self.command, wanted).filter(|_| self.is_waiting())?;
        self.input.write_all(message.as_bytes()).ok()?;
        children.set_role(self.pid, role);
        self.process.take()
    }
}

impl Drop for Standby {
    fn drop(&mut self) {
        // Until it is reaped, the id can be no other process's.
        if self.is_waiting() {
            kill_process_group(self.pid, Signal::KILL).ok();
        }
    }
}

/// What `_muster/standby.py` reads: the whole command, the arguments to add and the variables to set.
fn release_message(started: &Command, wanted: &Command) -> Option<String> {
    let added = wanted.words.strip_prefix(&started.words[..])?;
    let changed =
        Vec::from_iter(wanted.env.iter().filter(|(name, value)| started.env.get(*name) != Some(value)));
    let may_differ = changed.iter().all(|(name, _)| LATE_VARIABLES.contains(&name.as_str()));
    if !may_differ || started.env.keys().any(|name| !wanted.env.contains_key(name)) {
        return None;
    }
    let words = wanted.words.iter().map(|word| format!("w{word}\0"));
    let added = added.iter().map(|word| format!("a{word}\0"));
    let variables = changed.iter().map(|(name, value)| format!("v{name}={value}\0"));
    Some(words.chain(added).chain(variables).chain(["go".into()]).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn command(words: &str, env: &str) -> Command {
        let env = env.split(' ').filter_map(|pair| pair.split_once('='));
        Command {
            words: words.split(' ').map(String::from).collect(),
            env: env.map(|(name, value)| (name.into(), value.into())).collect(),
        }
    }

    #[test]
    fn a_standby_serves_only_a_start_that_its_imports_could_not_tell_from_its_own() {
        let started = command("python t.py", "RANK=1 MASTER_ADDR=a");
        let message = release_message(&started, &command("python t.py -r", "RANK=1 MASTER_ADDR=b"));
        assert_eq!(message.unwrap(), "wpython\0wt.py\0w-r\0a-r\0vMASTER_ADDR=b\0go");
        for (words, env) in [
            ("python u.py", "RANK=1 MASTER_ADDR=a"),
            ("python t.py", "RANK=2 MASTER_ADDR=a"),
            ("python t.py", "MASTER_ADDR=a"),
            ("python t.py", "RANK=1 MASTER_ADDR=a OMP_NUM_THREADS=1"),
        ] {
            assert_eq!(release_message(&started, &command(words, env)), None, "{words} {env}");
        }
    }
}
