//! Processes and their descendants, as `/proc` shows them.

use std::fmt::Display;
use std::fs;
use std::io::{self, BufRead, BufReader};
use std::path::PathBuf;

use rustix::process::Pid;

use super::memory;
use crate::process::Stat;

/// One moment's view of a process.
pub struct Process {
    pub pid: Pid,
    pub stat: Stat,
    /// The file name of its first word: for a script, the interpreter.
    pub program: String,
    pub words: Vec<String>,
    pub executable: Option<PathBuf>,
    /// Its input, output and error. A pipe's name is the same at both ends.
    pub streams: [PathBuf; 3],
    pub children: Vec<Process>,
}

impl Process {
    /// Reads a process, and those of `all` that descend from it.
    pub fn read(stat: &Stat, all: &[Stat]) -> Self {
        Self::read_to_depth(stat, all, 100)
    }

    fn read_to_depth(stat: &Stat, all: &[Stat], depth: u32) -> Self {
        let pid = stat.pid;
        let link = |name| fs::read_link(format!("/proc/{pid}/{name}")).ok();
        let words = memory::arguments(pid);
        let executable = link("exe");
        let program =
            words.first().map(String::as_str).or(executable.as_ref().and_then(|path| path.to_str()));
        let children = all.iter().filter(|child| depth > 0 && child.parent == Some(pid));
        Self {
            pid,
            stat: *stat,
            // A login shell's name starts with a dash.
            program: program.map_or("", file_name).trim_start_matches('-').into(),
            words,
            executable,
            streams: ["fd/0", "fd/1", "fd/2"].map(|name| link(name).unwrap_or_default()),
            children: children.map(|child| Self::read_to_depth(child, all, depth - 1)).collect(),
        }
    }

    /// Itself and its descendants, parents first.
    pub fn family(&self) -> Vec<&Self> {
        std::iter::once(self).chain(self.children.iter().flat_map(Self::family)).collect()
    }

    /// For an interpreter: the file name of the script that it runs, or the module's name.
    pub fn script(&self) -> &str {
        self.words.iter().skip(1).find(|word| !word.starts_with('-')).map_or("", |word| file_name(word))
    }

    /// Whether it was started with this variable.
    pub fn has_variable(&self, name: &str) -> bool {
        memory::has_variable(self.pid, name)
    }

    /// Those of its output and error that are pipes.
    pub fn output_pipes(&self) -> impl Iterator<Item = &PathBuf> {
        self.streams[1..].iter().filter(|stream| stream.to_string_lossy().starts_with("pipe:"))
    }

    /// The TCP sockets on which it listens.
    pub fn listeners(&self) -> Vec<PathBuf> {
        let mut sockets = sockets_of(self.pid);
        if !sockets.is_empty() {
            let listening = listening_sockets(self.pid);
            sockets.retain(|socket| listening.iter().any(|(listener, _)| listener == socket));
        }
        sockets
    }
}

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or_default()
}

pub fn open_files(pid: Pid) -> impl Iterator<Item = PathBuf> {
    let files = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    files.filter_map(|file| fs::read_link(file.path()).ok())
}

pub fn sockets_of(pid: Pid) -> Vec<PathBuf> {
    open_files(pid).filter(|file| file.to_string_lossy().starts_with("socket:")).collect()
}

/// The TCP sockets that listen in a process's network namespace, with their ports.
pub fn listening_sockets(process: impl Display) -> Vec<(PathBuf, u16)> {
    // Listeners come first, in the state 0A. The rest of a table can be long.
    let listener = |row: io::Result<String>| match row.ok()?.split_whitespace().collect::<Vec<_>>()[..] {
        [_, address, _, "0A", _, _, _, _, _, inode, ..] => Some((
            format!("socket:[{inode}]").into(),
            u16::from_str_radix(address.rsplit(':').next()?, 16).ok()?,
        )),
        _ => None,
    };
    let tables =
        ["tcp", "tcp6"].into_iter().flat_map(|table| fs::File::open(format!("/proc/{process}/net/{table}")));
    tables.flat_map(|table| BufReader::new(table).lines().skip(1).map_while(listener)).collect()
}
