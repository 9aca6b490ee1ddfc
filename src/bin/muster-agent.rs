//! The first process of every trainer container.

fn main() -> std::process::ExitCode {
    muster::agent_main()
}
