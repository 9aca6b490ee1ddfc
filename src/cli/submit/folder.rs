//! What of a folder goes into a job's code, and what is left out.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use ignore::gitignore::{Gitignore, GitignoreBuilder, Glob};

use crate::cli::manifest::read_text;
use crate::cli::output::{self, count, size};
use crate::code::{self, Entry, Kind, MAX_PACKED, MAX_UNPACKED};

/// In each folder, the later file's rules win.
const IGNORE_FILES: [&str; 2] = [".gitignore", ".musterignore"];
/// The walk ends here, so that a folder with millions of files is refused at once.
const MAX_ENTRIES: usize = 20_000;
/// How many paths a message names.
const MAX_NAMED: usize = 5;

/// Packs a folder, and says what it has left out.
pub fn pack(folder: &Path) -> Result<Vec<u8>> {
    let root = folder.canonicalize().with_context(|| format!("--code: cannot read {}", folder.display()))?;
    ensure!(root.is_dir(), "--code: {} is a file: give its folder", folder.display());
    let mut walk =
        Walk { root: &root, rules: Vec::new(), entries: Vec::new(), bytes: 0, left_out: BTreeMap::new() };
    walk.add_rules_from_above()?;
    walk.visit(&root)?;
    ensure!(walk.entries.len() < MAX_ENTRIES, too_large(&walk.entries));
    walk.drop_links_to_what_is_left_out();
    for (why, paths) in &walk.left_out {
        output::note(format_args!("leaving out {why}: {}", some_of(paths)));
    }
    let files = walk.entries.iter().filter(|entry| entry.kind != Kind::Folder).count();
    ensure!(files > 0, "--code: {} has no file to send", folder.display());
    let packed = if walk.bytes <= MAX_UNPACKED { code::pack(&root, &walk.entries)? } else { None };
    let packed = packed.ok_or_else(|| too_large(&walk.entries))?;
    output::note(format_args!(
        "the code has {}, and is {} packed",
        count(files, "file"),
        size(packed.len() as u64)
    ));
    Ok(packed)
}

struct Walk<'a> {
    root: &'a Path,
    /// Those of the folders that the walk is in, the outermost first.
    rules: Vec<Gitignore>,
    /// In order of path, so that the archive is reproducible.
    entries: Vec<Entry>,
    bytes: u64,
    left_out: BTreeMap<&'static str, Vec<PathBuf>>,
}

impl Walk<'_> {
    /// In a Git repository, the rules of the folders above count too.
    fn add_rules_from_above(&mut self) -> Result<()> {
        let Some(top) = self.root.ancestors().find(|folder| folder.join(".git").exists()) else {
            return Ok(());
        };
        self.rules.push(read_rules(top, &[".git/info/exclude"])?);
        let above =
            Vec::from_iter(self.root.ancestors().skip(1).take_while(|folder| folder.starts_with(top)));
        for folder in above.into_iter().rev() {
            self.rules.push(read_rules(folder, &IGNORE_FILES)?);
        }
        // A folder that the repository ignores, as under a home folder's `*`, is no part of it.
        let is_ignored = |folder: &Path| self.rule_for(folder, true).is_some_and(|rule| !rule.is_whitelist());
        if self.root.ancestors().take_while(|folder| *folder != top).any(is_ignored) {
            self.rules.clear();
        }
        Ok(())
    }

    /// The innermost rule that names a path.
    fn rule_for(&self, path: &Path, is_folder: bool) -> Option<&Glob> {
        let mut rules =
            self.rules.iter().rev().filter(|rules| path.starts_with(rules.path()) && path != rules.path());
        rules.find_map(|rules| rules.matched(path, is_folder).inner().copied())
    }

    fn visit(&mut self, folder: &Path) -> Result<()> {
        let listed =
            fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
        let mut paths: Vec<_> = listed.with_context(|| unreadable(folder))?;
        paths.sort();
        self.rules.push(read_rules(folder, &IGNORE_FILES)?);
        for path in paths {
            if self.entries.len() < MAX_ENTRIES {
                self.add(&path)?;
            }
        }
        self.rules.pop();
        Ok(())
    }

    fn add(&mut self, path: &Path) -> Result<()> {
        let metadata = path.symlink_metadata().with_context(|| unreadable(path))?;
        let relative = path.strip_prefix(self.root)?.to_owned();
        let rule = self.rule_for(path, metadata.is_dir());
        let is_ignored = rule.is_some_and(|rule| !rule.is_whitelist());
        let kind = match unwanted(path, metadata.is_dir()) {
            _ if is_ignored && path.ends_with("__pycache__") => return Ok(()),
            None if is_ignored => Err("what .gitignore or .musterignore names"),
            Some(why) if !rule.is_some_and(|rule| asks_for(rule, path)) => Err(why),
            _ if metadata.is_dir() => Ok(Kind::Folder),
            _ if metadata.is_file() => Ok(Kind::File { bytes: metadata.len() }),
            _ if metadata.is_symlink() => {
                self.link(path).ok_or("links that lead out of the folder or nowhere")
            }
            _ => Err("pipes, sockets and devices"),
        };
        let kind = match kind {
            Ok(kind) => kind,
            Err(why) => {
                self.left_out.entry(why).or_default().push(relative);
                return Ok(());
            }
        };
        let entry = Entry { path: relative, mode: metadata.permissions().mode(), kind };
        self.bytes += entry.unpacked_bytes();
        self.entries.push(entry);
        if metadata.is_dir() { self.visit(path) } else { Ok(()) }
    }

    /// Such a link would lead nowhere in a pod.
    fn drop_links_to_what_is_left_out(&mut self) {
        let mut sent =
            HashSet::<PathBuf>::from_iter(self.entries.iter().map(|entry| self.root.join(&entry.path)));
        sent.insert(self.root.into());
        let dangles = |entry: &mut Entry| {
            matches!(entry.kind, Kind::Link { .. })
                && !self.root.join(&entry.path).canonicalize().is_ok_and(|target| sent.contains(&target))
        };
        for link in self.entries.extract_if(.., dangles) {
            self.left_out.entry("links to what is left out").or_default().push(link.path);
        }
    }

    /// A link that stays within the folder. An absolute one is made relative, since the folder moves.
    fn link(&self, path: &Path) -> Option<Kind> {
        let (written, reached) = (fs::read_link(path).ok()?, path.canonicalize().ok()?);
        let within = reached.strip_prefix(self.root).ok()?;
        let depth = path.strip_prefix(self.root).ok()?.components().count() - 1;
        let climbs = written.components().filter(|part| *part == Component::ParentDir).count();
        let target = match written.is_relative() && climbs <= depth {
            true => written,
            false => PathBuf::from_iter(vec![".."; depth]).join(".").join(within),
        };
        Some(Kind::Link { target })
    }
}

/// Whether it is a `!` rule of a `.musterignore` that spells the name. One in `.gitignore` is not meant for a cluster.
fn asks_for(rule: &Glob, path: &Path) -> bool {
    rule.is_whitelist()
        && Path::new(&rule.original()[1..]).file_name() == path.file_name()
        && rule.from().is_some_and(|file| file.ends_with(IGNORE_FILES[1]))
}

/// Why something is left out unless a rule asks for it by name, if it is.
fn unwanted(path: &Path, is_folder: bool) -> Option<&'static str> {
    let name = path.file_name()?.to_str()?;
    let is_sample = [".example", ".sample", ".template"].iter().any(|end| name.ends_with(end));
    let is_dotenv = name.ends_with(".env")
        || ([".envrc", ".env.", ".env-", ".env_"].iter().any(|start| name.starts_with(start)) && !is_sample);
    if name == ".git" {
        Some("Git's own files")
    } else if is_folder && ["pyvenv.cfg", "conda-meta"].iter().any(|mark| path.join(mark).exists()) {
        Some("virtual environments")
    } else if is_folder && name == "__pycache__" {
        Some("Python's caches")
    } else {
        (is_dotenv && !is_folder).then_some(".env files, which may hold secrets")
    }
}

fn read_rules(folder: &Path, names: &[&str]) -> Result<Gitignore> {
    let mut rules = GitignoreBuilder::new(folder);
    for file in names.iter().map(|name| folder.join(name)).filter(|file| file.is_file()) {
        let text = read_text(&file).with_context(|| file.display().to_string())?;
        for line in text.split(['\r', '\n']) {
            // Git takes a pattern that it cannot parse for one that matches nothing.
            if let Err(error) = rules.add_line(Some(file.clone()), line) {
                output::note(format_args!("{}: skipping a rule: {error}", file.display()));
            }
        }
    }
    Ok(rules.build()?)
}

fn unreadable(path: &Path) -> String {
    format!("cannot read {} (.musterignore can leave it out)", path.display())
}

fn some_of(paths: &[PathBuf]) -> String {
    let mut paths = Vec::from_iter(paths);
    paths.sort_by_key(|path| path.components().count());
    let named =
        Vec::from_iter(paths.iter().take(MAX_NAMED).map(|path| path.display().to_string())).join(", ");
    match paths.len().saturating_sub(MAX_NAMED) {
        0 => named,
        more => format!("{named} and {more} more"),
    }
}

fn too_large(entries: &[Entry]) -> anyhow::Error {
    let files =
        entries.iter().filter(|entry| entry.bytes() > 0).map(|entry| (entry.path.clone(), entry.bytes()));
    // With the room that each file's header takes, so that a folder of many small ones stands out too.
    let mut folders = BTreeMap::<PathBuf, u64>::new();
    for entry in entries.iter().filter(|entry| entry.path.components().count() > 1) {
        *folders.entry(entry.path.iter().take(1).collect()).or_default() += entry.unpacked_bytes();
    }
    for (heading, mut sizes) in [("files", Vec::from_iter(files)), ("folders", Vec::from_iter(folders))] {
        sizes.sort_by_key(|(_, bytes)| Reverse(*bytes));
        let lines = sizes.iter().take(MAX_NAMED).map(|(path, bytes)| {
            format!("{:>11}  {}\n", size(*bytes), output::printable(&path.display().to_string()))
        });
        if !sizes.is_empty() {
            output::print_stderr(format!("The largest {heading}:\n{}", String::from_iter(lines)));
        }
    }
    anyhow!(
        "the code is too large: the limit is {} MiB packed, {} MiB unpacked and {MAX_ENTRIES} files, since every pod fetches it from the \
         API server. Name what is not code in .musterignore; put data on a volume, and install packages with spec.setup",
        MAX_PACKED >> 20,
        MAX_UNPACKED >> 20,
    )
}
