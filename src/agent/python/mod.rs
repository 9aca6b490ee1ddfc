//! The agent's side of the Python package beside this file, which runs inside the ranks. They talk through files.

use std::collections::HashSet;
use std::io::{self, Read};
use std::path::PathBuf;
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

const SOURCES: [(&str, &str); 7] = [
    ("_muster/__init__.py", include_str!("_muster/__init__.py")),
    ("_muster/checkpoints.py", include_str!("_muster/checkpoints.py")),
    ("_muster/imports.py", include_str!("_muster/imports.py")),
    ("_muster/lightning_trainer.py", include_str!("_muster/lightning_trainer.py")),
    ("_muster/standby.py", include_str!("_muster/standby.py")),
    ("_muster/transformers_trainer.py", include_str!("_muster/transformers_trainer.py")),
    // Last, so that it shows the others to be whole.
    ("sitecustomize.py", include_str!("sitecustomize.py")),
];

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
        // Opening a pipe could block for ever.
        let path = Some(self.state("last-checkpoint.json")).filter(|path| path.is_file())?;
        serde_json::from_reader(io::BufReader::new(fs::File::open(path).ok()?.take(8 << 10))).ok()
    }
}
