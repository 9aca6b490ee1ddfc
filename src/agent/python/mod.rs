//! The agent's side of the Python package beside this file, which runs inside the ranks. They talk through files.

use std::collections::HashSet;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::{env, fs};

use rustix::process::Pid;
use serde_json::json;

use super::coordination::Resumption;
use super::pod::{Settings, create_parent};
use crate::protocol::{Checkpoint, Environment};

pub const FOLDER: &str = "/muster/python";
/// The variable with the agent's process id, a colon, and the file in which its child is to list its imports.
pub const IMPORTS_VARIABLE: &str = "MUSTER_IMPORTS";
/// The variable that makes a process a standby, until its input ends.
pub const STANDBY_VARIABLE: &str = "MUSTER_STANDBY";

const SOURCES: [(&str, &str); 9] = [
    ("_muster/__init__.py", include_str!("_muster/__init__.py")),
    ("_muster/checkpoints.py", include_str!("_muster/checkpoints.py")),
    ("_muster/identity.py", include_str!("_muster/identity.py")),
    ("_muster/imports.py", include_str!("_muster/imports.py")),
    ("_muster/lightning_trainer.py", include_str!("_muster/lightning_trainer.py")),
    ("_muster/reading.py", include_str!("_muster/reading.py")),
    ("_muster/standby.py", include_str!("_muster/standby.py")),
    ("_muster/transformers_trainer.py", include_str!("_muster/transformers_trainer.py")),
    // Last, so that it shows the others to be whole.
    ("sitecustomize.py", include_str!("sitecustomize.py")),
];

/// By slot.
pub type ImportLists = Vec<Vec<u8>>;

/// The package's folder in one pod.
pub struct Package(PathBuf);

impl Package {
    pub fn of(settings: &Settings) -> Self {
        Self(settings.path(FOLDER))
    }

    fn state(&self, name: &str) -> PathBuf {
        self.0.join("state").join(name)
    }

    /// Writes the package if it is not there, and replaces the last start's state with this one's.
    pub fn install(&self, Resumption { settings, skipped, .. }: &Resumption) -> io::Result<()> {
        if !self.0.join("sitecustomize.py").exists() {
            for (name, source) in SOURCES {
                create_parent(&self.0.join(name))?;
                fs::write(self.0.join(name), source)?;
            }
        }
        fs::remove_dir_all(self.state("")).ok();
        fs::create_dir_all(self.state(""))?;
        if !settings.manual {
            let orders = json!({"resumes": settings.pattern.is_none(), "skipped": skipped});
            fs::write(self.state("checkpoints.json"), orders.to_string())?;
        }
        Ok(())
    }

    /// Puts the package first on a process's `PYTHONPATH`. `env` is what it gets over the inherited variables.
    pub fn add_to_path(&self, env: &mut Environment, inherited: &Environment) {
        let given = env.get("PYTHONPATH").or(inherited.get("PYTHONPATH")).filter(|path| !path.is_empty());
        let others = given.into_iter().flat_map(env::split_paths).filter(|folder| *folder != self.0);
        if let Ok(path) = env::join_paths([self.0.clone()].into_iter().chain(others)) {
            env.insert("PYTHONPATH".into(), path.to_string_lossy().into());
        }
    }

    pub fn imports_file(&self, slot: u32) -> PathBuf {
        self.0.join(format!("imports-{slot}"))
    }

    /// Only the package can make sense of it.
    pub fn imports(&self, slot: u32) -> Option<Vec<u8>> {
        read_bounded(&self.imports_file(slot), 1 << 20)
    }

    /// Where a spare lists the standbys that it leaves to the agent that it becomes.
    pub fn standbys_file(&self) -> PathBuf {
        self.0.join("standbys.json")
    }

    /// Asks the ranks to save and exit. Returns those that will hear of it, and so must get no SIGTERM.
    ///
    /// A rank ends its claim before it looks for the request, so one that is not returned here gets SIGTERM from
    /// the agent, and one that is sends it to itself if it does not save.
    pub fn ask_to_save(&self) -> HashSet<Pid> {
        if fs::File::create_new(self.state("stop")).is_ok() { self.claimants() } else { HashSet::new() }
    }

    /// The ranks that can save when they are asked to. Each makes its claim at the end of its first step.
    pub fn claimants(&self) -> HashSet<Pid> {
        let entries = fs::read_dir(self.state(""));
        let claimant = |entry: fs::DirEntry| {
            Pid::from_raw(entry.file_name().to_str()?.strip_prefix("claim-")?.parse::<i32>().ok()?.max(0))
        };
        entries.into_iter().flatten().flatten().filter_map(claimant).collect()
    }

    pub fn last_checkpoint(&self) -> Option<Checkpoint> {
        serde_json::from_slice(&read_bounded(&self.state("last-checkpoint.json"), 8 << 10)?).ok()
    }
}

/// The file in which a process with these variables lists its imports.
pub fn imports_file_of(variables: &Environment) -> Option<&str> {
    Some(variables.get(IMPORTS_VARIABLE)?.split_once(':')?.1)
}

/// `/proc` shows the variables that a standby was started with, so those of its release are kept in a file.
pub fn variables_at_release(first: &Environment) -> Option<Environment> {
    let file = variables_file(first).filter(|_| first.contains_key(STANDBY_VARIABLE))?;
    serde_json::from_slice(&read_bounded(file.as_ref(), 8 << 20)?).ok()
}

pub fn variables_file(variables: &Environment) -> Option<String> {
    Some(format!("{}.variables", imports_file_of(variables)?))
}

fn read_bounded(path: &Path, most: u64) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    // Opening a pipe could block for ever.
    fs::File::open(path.is_file().then_some(path)?).ok()?.take(most).read_to_end(&mut bytes).ok()?;
    Some(bytes)
}
