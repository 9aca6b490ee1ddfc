//! Says why a rank has failed, also if it has failed and cannot exit.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::rc::Rc;
use std::time::Duration;

use rustix::process::Pid;
use tokio::task::spawn_local;
use tokio::time::sleep;

use super::{Start, files};
use crate::agent::clock::now;
use crate::agent::concerns::{TOP_FRAMES, read_ending, without_epilogue};
use crate::agent::coordination::failure;
use crate::agent::diagnosis::read_ranks;
use crate::agent::output::{Output, last_lines, plain_text};
use crate::process::exit_code;
use crate::protocol::{Cause, ConcernType, Failure, FailureRule, Landmark, Signature, compile_pattern};

/// A main thread that an exception has ended is waiting for the others this soon after its traceback.
const UNWINDING: Duration = Duration::from_secs(2);
/// How much longer its process may take to exit.
const EXIT_PATIENCE: Duration = Duration::from_secs(8);
/// A thread that uses this much CPU time meanwhile may be saving, or be the real trainer. It gets until this long after the traceback.
const WORKING_TICKS: u64 = 200;
const WORKING_PATIENCE: Duration = Duration::from_secs(60);

impl Start {
    pub fn explain(&self, status: ExitStatus, rank: Option<u32>, output: &Output) -> Failure {
        let settings = &self.context.settings;
        let code = exit_code(status);
        // A kill for memory may have hit a child, so in a pod it can explain any code that the user has not
        // listed. Outside a pod it may have hit an unrelated process.
        let may_be_oom =
            code == Failure::KILLED || (settings.in_pod() && !settings.policy().has_rule_for_exit_code(code));
        let cause = match status.signal() {
            _ if may_be_oom && self.oom_kills.borrow_mut().any_recent() => Cause::OutOfMemory,
            Some(_) => Cause::Signal,
            None => Cause::Exit,
        };
        let output = plain_text(output.tail());
        let message = files::read_failure_file(settings, &self.facts)
            .unwrap_or_else(|| last_lines(without_epilogue(&output).as_bytes()));
        let failure = Failure { rank, exit_code: Some(code), ..failure(cause, settings.replica, message) };
        self.with_evidence(failure, &output)
    }

    /// Adds what the end of the output and the volumes show, and what the rules make of that.
    fn with_evidence(&self, failure: Failure, output: &str) -> Failure {
        let (policy, code) = (self.context.settings.policy(), failure.exit_code.unwrap_or_default());
        if policy.has_rule_for_exit_code(code) {
            return failure;
        }
        let mut evidence = read_ending(output, code);
        let concern = match evidence.signature {
            Some(Signature::BrokenDevice) => Some(ConcernType::HardwareError),
            Some(Signature::NoSpace) | None
                if let Some(full) = self.volumes.filled(evidence.signature.is_some()) =>
            {
                evidence.error = Some(format!("the volume at {} has no room", full.mount.display()));
                evidence.node_at_fault = (!full.is_own).then_some(false);
                Some(ConcernType::DiskFull)
            }
            _ => None,
        };
        let has_matched = |rule: &FailureRule| {
            let pattern = rule.pattern.as_deref().and_then(|pattern| compile_pattern(pattern).ok());
            pattern.is_some_and(|pattern| {
                output.lines().chain(failure.message.lines()).any(|line| pattern.is_match(line))
            })
        };
        let action = policy.action_after_failure(concern, has_matched);
        let evidence = Some(evidence.bounded()).filter(|evidence| *evidence != Default::default());
        Failure { concern, action, evidence: evidence.map(Box::new), ..failure }
    }

    /// Looks out for a rank whose main thread has ended with a traceback, and that a thread or a child keeps alive.
    pub(super) fn note_traceback(self: &Rc<Self>, bytes: &[u8]) {
        let has_top_frame =
            TOP_FRAMES.iter().any(|text| memchr::memmem::find(bytes, text.as_bytes()).is_some());
        if has_top_frame && !self.awaits_unwinding.replace(true) {
            let start = self.clone();
            spawn_local(async move { start.fail_if_unable_to_exit().await });
        }
    }

    async fn fail_if_unable_to_exit(&self) -> Option<()> {
        let traceback_time = now();
        sleep(UNWINDING).await;
        self.awaits_unwinding.set(false);
        // A program that has caught the exception goes on, and is not disturbed.
        let has_gone_on = || self.progress.vitals().progress_time > Some(traceback_time + UNWINDING / 4);
        let output = plain_text(&self.context.log.tail.borrow());
        let error = read_ending(&output, 1).error.filter(|_| !has_gone_on())?;
        let mut before = self.waiting_at_exit(None).await?;
        let rank = loop {
            sleep(EXIT_PATIENCE).await;
            let waiter =
                if has_gone_on() { return None } else { self.waiting_at_exit(Some(before.pid)).await? };
            let is_working = waiter.is_requesting || waiter.cpu_ticks > before.cpu_ticks + WORKING_TICKS;
            if !is_working || now() >= traceback_time + WORKING_PATIENCE {
                break waiter.rank;
            }
            before = waiter;
        };
        self.context.log.say(
            "a rank's main thread has ended with a traceback, but a thread or a child keeps it from exiting",
        );
        // Other threads may have written on since.
        let after = output.rfind(&error)?;
        let output = &output[..output[after..].find('\n').map_or(output.len(), |end| after + end)];
        let failure = failure(Cause::Exit, self.facts.replica, last_lines(output.as_bytes()));
        self.fail(self.with_evidence(Failure { rank, exit_code: Some(1), ..failure }, output));
        Some(())
    }

    /// A process whose main thread has ended, and waits for other threads or for children. It may have to be this one.
    async fn waiting_at_exit(&self, wanted: Option<Pid>) -> Option<Waiter> {
        let trees = if self.is_stopping() { return None } else { self.snapshot().await? };
        let found = read_ranks(&trees).await.into_iter().find(|found| {
            found.stack.passes(Landmark::WaitsAtExit) && wanted.is_none_or(|pid| pid == found.process.pid)
        })?;
        Some(Waiter {
            pid: found.process.pid,
            rank: found.process.rank,
            cpu_ticks: found.process.family().iter().map(|process| process.stat.cpu_ticks).sum(),
            is_requesting: found.all_threads.passes(Landmark::Request),
        })
    }
}

struct Waiter {
    pid: Pid,
    rank: Option<u32>,
    /// With those of its descendants.
    cpu_ticks: u64,
    is_requesting: bool,
}
