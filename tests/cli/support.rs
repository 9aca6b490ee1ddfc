//! Runs `muster` in a scratch folder.

use std::io::Write;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use tempfile::TempDir;

pub use crate::ran::Ran;

pub const MUSTER: &str = env!("CARGO_BIN_EXE_muster");
pub const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// A job named `demo`. The lines of `spec` start on line 6.
pub fn job(spec: &str) -> String {
    let spec: String = spec.lines().map(|line| format!("  {line}\n")).collect();
    format!(
        "apiVersion: muster.dev/v1alpha1\nkind: TrainingJob\nmetadata: {{name: demo}}\nspec:\n  image: train:1\n{spec}"
    )
}

pub struct Folder(pub TempDir);

impl Folder {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    /// A folder with this in `job.yaml`.
    pub fn with(manifest: impl AsRef<[u8]>) -> Self {
        let folder = Self::new();
        folder.write("job.yaml", manifest);
        folder
    }

    pub fn write(&self, file: &str, content: impl AsRef<[u8]>) {
        let path = self.0.path().join(file);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, content).unwrap();
    }

    /// Empty if there is no such file.
    pub fn read(&self, file: &str) -> String {
        std::fs::read_to_string(self.0.path().join(file)).unwrap_or_default()
    }

    /// A command that cannot find the user's own cluster.
    pub fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(MUSTER);
        command.args(shlex::split(arguments).unwrap()).current_dir(self.0.path()).env_clear();
        command
            .env("PATH", std::env::var_os("PATH").unwrap())
            .env("HOME", self.0.path())
            .env("TMPDIR", self.0.path());
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    pub fn muster(&self, arguments: &str) -> Ran {
        self.pipe("", arguments)
    }

    /// With a limit on CPU time that only work which compares every pair of items would reach.
    pub fn muster_capped(&self, arguments: &str) -> Ran {
        let mut shell = Command::new("sh");
        shell.args(["-c", &format!("ulimit -t 60 && exec \"$0\" {arguments}"), MUSTER]);
        shell.current_dir(self.0.path()).output().unwrap().into()
    }

    pub fn pipe(&self, input: &str, arguments: &str) -> Ran {
        let mut child = self.command(arguments).spawn().unwrap();
        child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
        child.wait_with_output().unwrap().into()
    }
}

impl From<std::process::Output> for Ran {
    fn from(output: std::process::Output) -> Self {
        let [out, err] =
            [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        Self { code: output.status.code(), out, err }
    }
}

impl Ran {
    pub fn sorted_lines(&self) -> Vec<&str> {
        let mut lines: Vec<_> = self.out.lines().collect();
        lines.sort();
        lines
    }
}

#[track_caller]
pub fn wait_until(what: &str, holds: impl Fn() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(120);
    while !holds() {
        assert!(Instant::now() < deadline, "timed out waiting for {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}
