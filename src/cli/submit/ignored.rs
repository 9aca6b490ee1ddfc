//! What the ignore files say of a path, and whether Git tracks it.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, anyhow, ensure};
use ignore::gitignore::{Gitignore, GitignoreBuilder, Glob, gitconfig_excludes_path};

use crate::cli::manifest::read_text;
use crate::cli::output;

const OWN_FILE: &str = ".musterignore";

#[derive(Clone, Copy, PartialEq)]
pub enum Verdict {
    Ignored,
    /// A `!` rule of a `.musterignore` spells its name. One in `.gitignore` is not meant for a cluster.
    AskedFor,
    Unnamed,
}

/// The rules that hold in the folder that a walk is in.
#[derive(Default)]
pub struct Rules {
    /// The outermost first, since a later file's rules win.
    files: Vec<IgnoreFile>,
    /// The user's global ignore file, once for each repository that the walk is in. All other rules win over it.
    global: Vec<IgnoreFile>,
    /// The files that Git tracks, and the folders on the way to them.
    tracked: HashSet<PathBuf>,
}

struct IgnoreFile {
    rules: Gitignore,
    is_own: bool,
}

impl Rules {
    /// In a Git repository, the rules of the folders above count too.
    pub fn above(root: &Path) -> Result<Self> {
        let mut rules = Self::default();
        let Some(top) = root.ancestors().find(|folder| is_repository(folder)) else { return Ok(rules) };
        if top != root {
            rules.ask_git(root);
        }
        rules.read(top, ".git/info/exclude")?;
        let above = Vec::from_iter(root.ancestors().skip(1).take_while(|folder| folder.starts_with(top)));
        for folder in above.into_iter().rev() {
            let inner = root.ancestors().find(|inner| inner.parent() == Some(folder)).unwrap_or(root);
            rules.read_folder(folder)?;
            // A folder that the repository ignores, as under a home folder's `*`, is no part of it.
            if rules.tracked.is_empty() && rules.verdict(inner, true) == Verdict::Ignored {
                rules.files.clear();
                break;
            }
        }
        if top != root {
            rules.read_global(top)?;
        }
        Ok(rules)
    }

    pub fn enter(&mut self, folder: &Path) -> Result<()> {
        if is_repository(folder) {
            self.ask_git(folder);
            self.read_global(folder)?;
        }
        self.read_folder(folder)
    }

    pub fn leave(&mut self, folder: &Path) {
        while self.files.pop_if(|file| file.rules.path() == folder).is_some() {}
        self.global.pop_if(|file| file.rules.path() == folder);
    }

    pub fn verdict(&self, path: &Path, is_folder: bool) -> Verdict {
        let spells_name = |rule: &Glob| Path::new(&rule.original()[1..]).file_name() == path.file_name();
        match innermost(self.global.iter().chain(&self.files), path, is_folder) {
            Some((rule, _)) if !rule.is_whitelist() => Verdict::Ignored,
            Some((rule, file)) if file.is_own && spells_name(rule) => Verdict::AskedFor,
            _ => Verdict::Unnamed,
        }
    }

    /// Whether Git tracks it, or something in it, and no `.musterignore` leaves it out.
    pub fn keeps_tracked(&self, path: &Path, is_folder: bool) -> bool {
        let own_files = self.files.iter().filter(|file| file.is_own);
        self.tracked.contains(path)
            && innermost(own_files, path, is_folder).is_none_or(|(rule, _)| rule.is_whitelist())
    }

    fn read_folder(&mut self, folder: &Path) -> Result<()> {
        [".gitignore", OWN_FILE].into_iter().try_for_each(|name| self.read(folder, name))
    }

    fn read(&mut self, folder: &Path, name: &str) -> Result<()> {
        self.files.extend(IgnoreFile::read(folder, Path::new(name))?);
        Ok(())
    }

    fn read_global(&mut self, repository: &Path) -> Result<()> {
        if let Some(file) = global_file(repository) {
            self.global.extend(IgnoreFile::read(repository, &file)?);
        }
        Ok(())
    }

    fn ask_git(&mut self, folder: &Path) {
        let listed = tracked_files(folder).unwrap_or_else(|error| {
            output::note(format_args!("taking the files in {} for untracked: {error:#}", folder.display()));
            Vec::new()
        });
        for file in listed {
            for path in file.ancestors() {
                if !self.tracked.insert(path.into()) {
                    break;
                }
            }
        }
    }
}

impl IgnoreFile {
    /// The rules for `folder` in a file, if it exists. A relative `name` is within that folder.
    fn read(folder: &Path, name: &Path) -> Result<Option<Self>> {
        let file = folder.join(name);
        if !file.is_file() {
            return Ok(None);
        }
        let mut rules = GitignoreBuilder::new(folder);
        for line in read_text(&file).with_context(|| file.display().to_string())?.split(['\r', '\n']) {
            // Git takes a pattern that it cannot parse for one that matches nothing.
            if let Err(error) = rules.add_line(None, line) {
                output::note(format_args!("{}: skipping a rule: {error}", file.display()));
            }
        }
        // Each rule has been parsed, so only the library's limit on their size is left to fail.
        let rules = rules.build().map_err(|_| {
            anyhow!(
                "{} has too many rules with wildcards: the limit is 10 MiB once they are compiled, which is several \
                 thousand. Name whole folders instead",
                file.display()
            )
        })?;
        Ok(Some(Self { rules, is_own: name == Path::new(OWN_FILE) }))
    }
}

fn innermost<'a>(
    files: impl DoubleEndedIterator<Item = &'a IgnoreFile>,
    path: &Path,
    is_folder: bool,
) -> Option<(&'a Glob, &'a IgnoreFile)> {
    files.rev().find_map(|file| Some((*file.rules.matched(path, is_folder).inner()?, file)))
}

fn is_repository(folder: &Path) -> bool {
    folder.join(".git").exists()
}

/// Git knows of included and per-repository settings. The library knows the default, and needs no Git.
fn global_file(repository: &Path) -> Option<PathBuf> {
    match git(repository, &["config", "-z", "--path", "core.excludesFile"]) {
        Ok(name) => Some(OsStr::from_bytes(name.strip_suffix(b"\0")?).into()),
        Err(_) => gitconfig_excludes_path(),
    }
}

fn tracked_files(folder: &Path) -> Result<Vec<PathBuf>> {
    let listed = git(folder, &["ls-files", "-z"])?;
    let names = listed.split(|byte| *byte == 0).filter(|name| !name.is_empty());
    Ok(names.map(|name| folder.join(OsStr::from_bytes(name))).collect())
}

fn git(folder: &Path, arguments: &[&str]) -> Result<Vec<u8>> {
    let mut git = Command::new("git");
    // A repository's settings may name a program to watch its files, and sending code should run none.
    git.args(["-c", "core.fsmonitor="]).args(arguments).current_dir(folder);
    // Within a Git hook, these name the hook's repository.
    git.env_remove("GIT_DIR").env_remove("GIT_WORK_TREE").env_remove("GIT_INDEX_FILE");
    let ran = git.output().context("cannot run git")?;
    ensure!(
        ran.status.success(),
        "{}",
        String::from_utf8_lossy(&ran.stderr).lines().next().unwrap_or("git failed")
    );
    Ok(ran.stdout)
}
