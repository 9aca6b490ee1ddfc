//! The operator and the command line.

fn main() -> std::process::ExitCode {
    muster::cli_main()
}
