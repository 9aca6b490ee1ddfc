//! A standby: the next start's process of one rank, which has imported its libraries and waits.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsFd, IntoRawFd, OwnedFd, RawFd};
use std::process::Stdio;

use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::{Pid, Signal, kill_process_group};
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot::error::TryRecvError;

use super::{Children, Exit, Role};
use crate::agent::python::{STANDBY_VARIABLE, variables_file};
use crate::agent::system::calls;
use crate::protocol::{CHECKPOINT_VARIABLE, Command};

/// The variables that may change before the release, since no library keeps them as it is imported.
const LATE_VARIABLES: [&str; 3] = ["MASTER_ADDR", "MUSTER_RESTARTS", CHECKPOINT_VARIABLE];

/// Dropping it kills the process.
pub struct Standby {
    pub pid: Pid,
    started_as: Started,
    input: File,
    /// Taken at the release. What it writes until then waits in the pipes.
    process: Option<(Exit, [OwnedFd; 2])>,
}

/// A standby's command, with all its variables.
#[derive(Clone, Serialize, Deserialize)]
pub enum Started {
    /// In a pod of a running gang.
    InPlace(Command),
    /// In a pod that has yet to join. It lacks the variables that depend on that, and stops at an import that uses one.
    Early(Command),
}

/// A standby that outlasts the agent's running itself again, with its input and its two outputs.
#[derive(Serialize, Deserialize)]
pub struct Bequest(i32, Started, [RawFd; 3]);

impl Standby {
    /// `piped` is the same command, with the pipes from its output.
    pub fn spawn(
        children: &Children,
        started_as: Started,
        (mut piped, pipes): (std::process::Command, [OwnedFd; 2]),
    ) -> io::Result<Self> {
        let (mut child, exit) =
            children.spawn(piped.env(STANDBY_VARIABLE, "1").stdin(Stdio::piped()), Role::Standby)?;
        let input = OwnedFd::from(child.stdin.take().ok_or(io::ErrorKind::BrokenPipe)?).into();
        let standby = Self { pid: Pid::from_child(&child), started_as, input, process: Some((exit, pipes)) };
        rustix::io::ioctl_fionbio(&standby.input, true)?;
        Ok(standby)
    }

    pub fn bequeath(mut self) -> Option<Bequest> {
        let (_, [out, err]) = self.is_waiting().then_some(self.process.as_ref())??;
        // Unlike the originals, these copies stay open.
        let [input, out, err] = [self.input.as_fd(), out.as_fd(), err.as_fd()].map(rustix::io::dup);
        let pipes = [input.ok()?, out.ok()?, err.ok()?].map(IntoRawFd::into_raw_fd);
        self.process = None;
        Some(Bequest(self.pid.as_raw_pid(), self.started_as.clone(), pipes))
    }

    pub fn inherit(children: &Children, Bequest(pid, started_as, pipes): Bequest) -> Option<Self> {
        let [input, out, err] = pipes.map(|number| {
            calls::inherited_descriptor(number).filter(|pipe| fcntl_setfd(pipe, FdFlags::CLOEXEC).is_ok())
        });
        let pid = Pid::from_raw(pid.max(0))?;
        let process = Some((children.adopt(pid, Role::Standby), [out?, err?]));
        Some(Self { pid, started_as, input: input?.into(), process })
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
        let message = release_message(&self.started_as, wanted).filter(|_| self.is_waiting())?;
        fs::write(variables_file(&wanted.env)?, serde_json::to_vec(&wanted.env).ok()?).ok()?;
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
fn release_message(started_as: &Started, wanted: &Command) -> Option<String> {
    let (Started::InPlace(started) | Started::Early(started)) = started_as;
    let added = wanted.words.strip_prefix(&started.words[..])?;
    let changed =
        Vec::from_iter(wanted.env.iter().filter(|(name, value)| started.env.get(*name) != Some(value)));
    let was_unknown = |name: &str| matches!(started_as, Started::Early(_)) && !started.env.contains_key(name);
    let may_differ =
        changed.iter().all(|(name, _)| LATE_VARIABLES.contains(&name.as_str()) || was_unknown(name));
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
        let started = Started::InPlace(command("python t.py", "RANK=1 MASTER_ADDR=a"));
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
        let early = Started::Early(command("python t.py", "A=1"));
        assert_eq!(
            release_message(&early, &command("python t.py", "A=1 RANK=2")).unwrap(),
            "wpython\0wt.py\0vRANK=2\0go"
        );
        assert_eq!(release_message(&early, &command("python t.py", "A=2 RANK=2")), None);
    }
}
