//! Whom the leader blames for a failure of the ranks, and what a restart in place costs.

use std::time::Duration;

use super::{Time, failure_of, unix_seconds};
use crate::protocol::{Cause, Charge, Counters, Failure, MemberId, Policy, Report, RuleAction, Signature};

/// A restart in place. It is paid for only when the ranks start again: a pod may yet be lost, or the attempt end.
#[derive(Clone)]
pub struct InPlaceRestart {
    pub failure: Failure,
    counters: Counters,
}

impl InPlaceRestart {
    /// `None` if the budget does not allow it.
    pub fn new(failure: &Failure, charge: Charge, report: &Report, policy: &Policy) -> Option<Self> {
        let before = run_totals(report);
        let after = before.spend(charge, policy)?;
        let charged = before.is_charged(charge);
        // A restart in place keeps the files of the start before, which may be what fails it.
        if charged && after.restarts_left(policy) == 0 {
            return None;
        }
        Some(Self { failure: Failure { charged, ..failure.clone() }, counters: own_share(after, report) })
    }

    pub fn pay(self, report: &mut Report, now: Time) {
        let Self { failure, counters } = self;
        report.counters = counters;
        if failure.charged && report.blamed.len() < Report::MAX_MEMBERS {
            report.blamed.extend(failure.suspect_pod());
        }
        let down_seconds = unix_seconds(now).saturating_sub(failure.time).try_into().ok();
        report.recovered.push(Failure { down_seconds, ..failure });
        report.recovered.drain(..report.recovered.len().saturating_sub(Report::MAX_RECOVERED));
    }
}

/// Counts a start's time towards what steady running earns.
pub fn credit(report: &mut Report, uptime: Duration, policy: &Policy) {
    let seconds = uptime.as_secs().try_into().unwrap_or(u32::MAX);
    report.counters = own_share(run_totals(report).after(seconds, policy), report);
}

/// The counters with the restarts that the operator has paid for, since both spend one budget.
fn run_totals(report: &Report) -> Counters {
    Counters { restarts: report.counters.restarts.saturating_add(report.paid), ..report.counters }
}

fn own_share(totals: Counters, report: &Report) -> Counters {
    Counters { restarts: totals.restarts.saturating_sub(report.paid), ..totals }
}

/// Whether a failure looks like the one before it so much that another start in place would be wasted.
pub fn is_repeat(failure: &Failure, report: &Report, policy: &Policy) -> bool {
    let Some(before) = report.recovered.last() else { return false };
    let evidence = failure.evidence.as_deref().zip(before.evidence.as_deref());
    let action = policy.action_after_program_error(failure.action);
    evidence.is_some_and(|(now, earlier)| now.repeats(earlier, failure.replica != before.replica))
        && !matches!(action, Some(RuleAction::Report | RuleAction::Restart))
}

/// A driver that succeeds without having run every rank has trained something else.
pub fn missing_ranks(finished: u32, planned: u32, driver: MemberId, now: Time) -> Option<Failure> {
    let message = format!(
        "the driver succeeded having run {finished} of {planned} ranks; remove any launcher.args that \
         change the number of ranks or the hosts"
    );
    (finished != planned).then(|| Failure { message, ..failure_of(driver, Cause::Unrunnable, now) })
}

/// Weighs a later failure of a process against the one that is blamed so far.
pub fn reconsider(blamed: &mut Failure, later: Failure, has_driver: bool, policy: &Policy) {
    // A rank that aborts through its driver has no code but the driver's.
    let exit_code = blamed.exit_code.or(later.exit_code);
    let is_driver = has_driver && blamed.rank.is_none();
    if guilt(&later, has_driver) > guilt(blamed, has_driver)
        && (is_driver || !is_victim(&later, blamed, policy))
    {
        *blamed = later;
    }
    blamed.exit_code = blamed.exit_code.or(exit_code);
}

/// How likely a process is to be the culprit rather than a victim, the least likely first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Guilt {
    /// A driver's exit code only repeats a rank's.
    Driver,
    PeerGone,
    /// It is surer if it names a rank.
    Exit {
        names_rank: bool,
    },
    KnownError {
        names_rank: bool,
    },
    Signal,
    /// The kernel counts its kills by pod, so the killed process's neighbours share the cause.
    OutOfMemory {
        was_killed: bool,
    },
    BrokenDevice,
    /// The concern was found while all ranks still ran.
    Verdict,
}

fn guilt(failure: &Failure, has_driver: bool) -> Guilt {
    let names_rank = failure.rank.is_some();
    match (failure.cause, failure.signature(), failure.action) {
        (Cause::Concern | Cause::Hang, _, Some(_)) => Guilt::Verdict,
        (_, Some(Signature::BrokenDevice), _) => Guilt::BrokenDevice,
        (Cause::OutOfMemory, ..) => {
            Guilt::OutOfMemory { was_killed: failure.exit_code == Some(Failure::KILLED) }
        }
        (Cause::Signal, ..) => Guilt::Signal,
        _ if has_driver && !names_rank => Guilt::Driver,
        (_, Some(Signature::PeerGone), None) => Guilt::PeerGone,
        (_, None, None) => Guilt::Exit { names_rank },
        _ => Guilt::KnownError { names_rank },
    }
}

/// Whether a death by signal is better explained by the exit that came before it.
fn is_victim(later: &Failure, first: &Failure, policy: &Policy) -> bool {
    match (later.cause, later.exit_code) {
        _ if later.signature() == Some(Signature::BrokenDevice) => false,
        // Collective libraries abort when a peer goes away.
        (Cause::Signal, Some(Failure::ABORTED)) => true,
        // SIGKILL comes from outside, never from a broken collective.
        (Cause::Signal, Some(Failure::KILLED)) => false,
        (Cause::Signal, _) => first.exit_code.is_some_and(|code| policy.has_rule_for_exit_code(code)),
        _ => false,
    }
}
