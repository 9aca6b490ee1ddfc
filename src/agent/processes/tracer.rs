//! Traces a few processes during a stop, to keep a second SIGTERM from them and their exit from their parent.
//! It also freezes a launcher's main thread, so that the launcher cannot kill its ranks.
//!
//! Where tracing is not allowed, they still get their SIGTERM.

use std::collections::HashMap;

use rustix::process::{Pid, Signal, WaitStatus};

use crate::agent::system_calls::{Trace, ptrace, signalled_itself};

#[derive(Default)]
pub struct Tracer {
    traced: HashMap<Pid, Traced>,
}

#[derive(Default)]
struct Traced {
    had_sigterm: bool,
    holds_exit: bool,
    /// It has ended, but keeps its files open, and its parent does not know.
    held: bool,
    main_thread: MainThread,
}

#[derive(Default)]
enum MainThread {
    #[default]
    Free,
    /// It has been told to stop, and has yet to report.
    Freezing,
    /// It waits for this answer to its report.
    Frozen(Trace),
}

impl Tracer {
    pub fn trace(&mut self, pid: Pid, holds_exit: bool) {
        if !self.traced.contains_key(&pid) && ptrace(pid, Trace::Seize { exit: holds_exit }).is_ok() {
            self.traced.insert(pid, Traced { holds_exit, ..Traced::default() });
        }
    }

    /// Stops a process's main thread alone, and says whether it could.
    pub fn freeze(&mut self, pid: Pid) -> bool {
        self.trace(pid, false);
        let Some(traced) = self.traced.get_mut(&pid) else { return false };
        traced.main_thread = MainThread::Freezing;
        ptrace(pid, Trace::Interrupt).is_ok()
    }

    pub fn thaw(&mut self, pid: Pid) {
        let main_thread = self.traced.get_mut(&pid).map(|traced| std::mem::take(&mut traced.main_thread));
        if let Some(MainThread::Frozen(answer)) = main_thread {
            ptrace(pid, answer).ok();
        }
    }

    /// Answers a traced process that has stopped to report.
    pub fn stopped(&mut self, pid: Pid, status: WaitStatus) {
        let traced = self.traced.entry(pid).or_default();
        let signal = status.stopping_signal().unwrap_or(0);
        let event = status.as_raw() >> 16;
        let answer = match event {
            libc::PTRACE_EVENT_EXIT if traced.holds_exit => {
                traced.held = true;
                return;
            }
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
        if matches!(traced.main_thread, MainThread::Freezing) && event != libc::PTRACE_EVENT_EXIT {
            traced.main_thread = MainThread::Frozen(answer);
        } else {
            ptrace(pid, answer).ok();
        }
    }

    pub fn forget(&mut self, pid: Pid) {
        self.traced.remove(&pid);
    }

    pub fn is_held(&self, pid: Pid) -> bool {
        self.traced.get(&pid).is_some_and(|traced| traced.held)
    }

    pub fn awaits_sigterm(&self, pid: Pid) -> bool {
        self.traced.get(&pid).is_some_and(|traced| !traced.had_sigterm)
    }

    pub fn holds_any(&self) -> bool {
        self.traced.values().any(|traced| traced.held)
    }

    /// Lets every process exit.
    pub fn release(&mut self) {
        for (pid, traced) in &mut self.traced {
            traced.holds_exit = false;
            if std::mem::take(&mut traced.held) {
                ptrace(*pid, Trace::Continue(0)).ok();
            }
        }
    }
}
