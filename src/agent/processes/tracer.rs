//! Traces a few processes during a stop, to keep a second SIGTERM from them and their exit from their parent.
//! It also freezes a launcher's main thread, so that the launcher cannot kill its ranks.
//!
//! Where tracing is not allowed, they still get their SIGTERM.

use std::collections::HashMap;

use rustix::process::{Pid, Signal, WaitStatus};

use crate::agent::system::calls::{Trace, ptrace, signalled_itself};

#[derive(Default)]
pub struct Tracer {
    traced: HashMap<Pid, Traced>,
}

#[derive(Default)]
struct Traced {
    had_sigterm: bool,
    hold: Hold,
    /// The answer for which it is waiting, once it has stopped where it is to be held.
    withheld: Option<Trace>,
}

/// Where a traced process is kept waiting until it is released.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Hold {
    #[default]
    Nowhere,
    /// It has then ended, but keeps its files open, and its parent does not know.
    AtExit,
    /// Its main thread stops at once, and its other threads go on.
    MainThread,
}

impl Tracer {
    /// Says whether it could. Only `MainThread` replaces an earlier hold.
    pub fn trace(&mut self, pid: Pid, hold: Hold) -> bool {
        if !self.traced.contains_key(&pid) && ptrace(pid, Trace::Seize { exit: hold == Hold::AtExit }).is_ok()
        {
            self.traced.insert(pid, Traced { hold, ..Traced::default() });
        }
        let Some(traced) = self.traced.get_mut(&pid) else { return false };
        if hold == Hold::MainThread {
            traced.hold = hold;
            return ptrace(pid, Trace::Interrupt).is_ok();
        }
        true
    }

    /// Answers a traced process that has stopped to report.
    pub fn stopped(&mut self, pid: Pid, status: WaitStatus) {
        let traced = self.traced.entry(pid).or_default();
        let signal = status.stopping_signal().unwrap_or(0);
        let event = status.as_raw() >> 16;
        let answer = match event {
            // A handler may end its process by raising the signal again, so that one gets through.
            0 if signal == Signal::TERM.as_raw() && !signalled_itself(pid) => {
                let is_repeat = std::mem::replace(&mut traced.had_sigterm, true);
                Trace::Continue(if is_repeat { 0 } else { signal })
            }
            0 => Trace::Continue(signal),
            // With any other signal than SIGTRAP, this event is an ordinary stop.
            _ if signal != Signal::TRAP.as_raw() => Trace::Listen,
            _ => Trace::Continue(0),
        };
        if traced.hold == if event == libc::PTRACE_EVENT_EXIT { Hold::AtExit } else { Hold::MainThread } {
            traced.withheld = Some(answer);
        } else {
            ptrace(pid, answer).ok();
        }
    }

    pub fn forget(&mut self, pid: Pid) {
        self.traced.remove(&pid);
    }

    /// The processes that have ended, and whose parents do not know.
    pub fn held_exits(&self) -> Vec<Pid> {
        let held = self.traced.iter().filter(|(_, it)| it.hold == Hold::AtExit && it.withheld.is_some());
        held.map(|(pid, _)| *pid).collect()
    }

    pub fn awaits_sigterm(&self, pid: Pid) -> bool {
        self.traced.get(&pid).is_some_and(|traced| !traced.had_sigterm)
    }

    /// Lets every process go on, or exit.
    pub fn release(&mut self) {
        for (pid, traced) in &mut self.traced {
            traced.hold = Hold::Nowhere;
            if let Some(answer) = traced.withheld.take() {
                ptrace(*pid, answer).ok();
            }
        }
    }
}
