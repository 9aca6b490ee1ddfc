//! Inside the pod: the gang, its processes and the remote shell.

pub fn main() -> std::process::ExitCode {
    std::process::ExitCode::FAILURE
}
