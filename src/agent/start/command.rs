//! Starting a program, and saying why it could not be started.

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::process::Command;

use rustix::io::Errno;

use crate::agent::coordination::failure;
use crate::protocol::{Cause, Environment, Failure};

/// A command that inherits the agent's variables, and the pipes from its output and error.
/// They can reach their end only once the command is dropped.
pub fn piped_command(words: &[String], env: &Environment) -> io::Result<(Command, [OwnedFd; 2])> {
    let ((out, stdout), (err, stderr)) = (io::pipe()?, io::pipe()?);
    let mut command = Command::new(words.first().map_or("", String::as_str));
    command.args(words.iter().skip(1)).envs(env).stdout(stdout).stderr(stderr);
    Ok((command, [out.into(), err.into()]))
}

/// Says why a program did not start, and what to do about it.
pub fn cannot_start(replica: u32, words: &[String], error: &io::Error) -> Failure {
    let program = words.first().map_or("", String::as_str);
    let problem = match Errno::from_io_error(error) {
        Some(Errno::NOENT) if program.contains('/') && Path::new(program).exists() => {
            "needs an interpreter that is not in the image; check its #! line and its line endings".into()
        }
        Some(Errno::NOENT | Errno::NOTDIR) if program.contains('/') => {
            "does not exist; add it to the image, or correct the command or workingDir".into()
        }
        Some(Errno::NOENT) => {
            "is not on the image's PATH; install it in the image, or add its folder to PATH".into()
        }
        Some(Errno::ACCESS) => {
            "is not executable; chmod +x it, or put its interpreter first in the command".into()
        }
        Some(Errno::NOEXEC) => format!(
            "is not a program for this machine; add a #! line, or build it for the architecture {}",
            std::env::consts::ARCH
        ),
        Some(Errno::TOOBIG) => "has arguments or variables too long for Linux; pass them in a file".into(),
        // Another try would meet these again.
        Some(Errno::NOTDIR | Errno::ISDIR | Errno::LOOP | Errno::NAMETOOLONG)
        | Some(Errno::PERM | Errno::INVAL | Errno::LIBBAD)
        | None => format!("cannot be started: {error}"),
        // Anything else may pass: a busy file, a network volume's fault, a lack of memory.
        _ => return failure(Cause::Setup, replica, format!("cannot start {program:?}: {error}")),
    };
    failure(Cause::Unrunnable, replica, format!("{program:?} {problem}"))
}
