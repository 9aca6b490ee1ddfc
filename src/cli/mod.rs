//! The `muster` command.

pub fn main() -> std::process::ExitCode {
    println!("{:#}", crate::api::crd());
    std::process::ExitCode::SUCCESS
}
