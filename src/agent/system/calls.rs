//! The system calls for which rustix has no safe form.
#![allow(unsafe_code, reason = "each call says why it is safe")]

use std::io;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};

use rustix::process::Pid;

/// What a tracer asks of a process.
pub enum Trace {
    /// Begin tracing, without stopping it. With `exit`, it also stops just before it exits.
    Seize { exit: bool },
    /// Go on, and receive this signal unless it is 0.
    Continue(i32),
    /// Stop and report. Its other threads go on.
    Interrupt,
    /// Stay stopped until SIGCONT.
    Listen,
}

pub fn ptrace(process: Pid, request: Trace) -> io::Result<()> {
    let (request, data) = match request {
        Trace::Seize { exit } => (libc::PTRACE_SEIZE, if exit { libc::PTRACE_O_TRACEEXIT } else { 0 }),
        Trace::Continue(signal) => (libc::PTRACE_CONT, signal),
        Trace::Interrupt => (libc::PTRACE_INTERRUPT, 0),
        Trace::Listen => (libc::PTRACE_LISTEN, 0),
    };
    // SAFETY: these requests take numbers, not pointers.
    check(unsafe { libc::ptrace(request, process.as_raw_nonzero().get(), 0usize, data as usize) })
}

/// Whether the signal for which a traced process has stopped is one that it sent to itself.
pub fn signalled_itself(process: Pid) -> bool {
    let pid = process.as_raw_nonzero().get();
    // SAFETY: the structure holds only numbers, and the kernel writes no more than its size.
    unsafe {
        let mut signal: libc::siginfo_t = std::mem::zeroed();
        libc::ptrace(libc::PTRACE_GETSIGINFO, pid, 0usize, &raw mut signal) == 0 && signal.si_pid() == pid
    }
}

/// Keeps each page of a range in memory from its first use on. It reads in none.
pub fn lock_once_used(start: u64, length: u64) -> io::Result<()> {
    // SAFETY: the kernel checks the range, and changes nothing in it.
    check(unsafe { libc::syscall(libc::SYS_mlock2, start, length, libc::MLOCK_ONFAULT) })
}

/// Sends SIGKILL to every other process of the container. Only its first process may call this.
pub fn kill_all_others() {
    // SAFETY: it takes no pointer.
    unsafe { libc::kill(-1, libc::SIGKILL) };
}

/// Takes a descriptor that the agent left open as it ran itself again.
pub fn inherited_descriptor(number: RawFd) -> Option<OwnedFd> {
    // SAFETY: it is open, and nothing owns it, since all that this program opens has the flag FD_CLOEXEC.
    unsafe { (number > 2 && libc::fcntl(number, libc::F_GETFD) == 0).then(|| OwnedFd::from_raw_fd(number)) }
}

fn check(result: libc::c_long) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
