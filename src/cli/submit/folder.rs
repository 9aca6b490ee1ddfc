//! What of a folder goes into a job's code, and what is left out.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};

use super::ignored::{Rules, Verdict};
use crate::cli::output::{self, count, size};
use crate::code::{self, Entry, Kind, MAX_PACKED, MAX_UNPACKED};

/// The most files, and the most folders. The walk ends there, so that a folder with millions is refused at once.
const MAX_FILES: usize = 20_000;
/// The work for each path grows with its depth, here and in every pod.
const MAX_DEPTH: usize = 100;
/// How many paths a message names.
const MAX_NAMED: usize = 5;
const DOTENV: &str = ".env files, which may hold secrets";
const IGNORED: &str = "what Git's ignore files or .musterignore name";

/// Packs a folder, and says what it has left out.
pub fn pack(folder: &Path) -> Result<Vec<u8>> {
    let root = folder.canonicalize().with_context(|| format!("--code: cannot read {}", folder.display()))?;
    ensure!(root.is_dir(), "--code: {} is a file: give its folder", folder.display());
    let rules = Rules::above(&root)?;
    let mut walk = Walk { root: &root, rules, entries: Vec::new(), folders: 0, left_out: BTreeMap::new() };
    walk.visit(&root, None)?;
    walk.drop_links_to_what_is_left_out();
    for (why, paths) in &walk.left_out {
        output::note(format_args!("leaving out {why}: {}", some_of(paths)));
    }
    let files = walk.entries.iter().filter(|entry| entry.kind != Kind::Folder).count();
    ensure!(files > 0, "--code: {} has no file to send", folder.display());
    let fits = code::unpacked_bytes(&walk.entries) < MAX_UNPACKED;
    let packed = if fits { code::pack(&root, &walk.entries)? } else { None };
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
    rules: Rules,
    /// In order of path, so that the archive is reproducible.
    entries: Vec<Entry>,
    folders: usize,
    left_out: BTreeMap<&'static str, Vec<PathBuf>>,
}

impl Walk<'_> {
    /// `excluded` says why the folder would have been left out, had Git tracked nothing in it.
    fn visit(&mut self, folder: &Path, excluded: Option<&'static str>) -> Result<()> {
        let listed =
            fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
        let mut paths: Vec<_> = listed.with_context(|| unreadable(folder))?;
        paths.sort();
        self.rules.enter(folder)?;
        paths.iter().try_for_each(|path| self.add(path, excluded))?;
        self.rules.leave(folder);
        Ok(())
    }

    fn add(&mut self, path: &Path, excluded: Option<&'static str>) -> Result<()> {
        let metadata = path.symlink_metadata().with_context(|| unreadable(path))?;
        let (relative, is_folder) = (path.strip_prefix(self.root)?.to_owned(), metadata.is_dir());
        let verdict = self.rules.verdict(path, is_folder);
        let objection = match verdict {
            Verdict::AskedFor => None,
            Verdict::Ignored => unwanted(path, is_folder).or(Some(IGNORED)),
            Verdict::Unnamed => unwanted(path, is_folder).or(excluded),
        };
        let is_kept = || self.rules.keeps_tracked(path, is_folder) && objection != Some(DOTENV);
        let kind = match objection {
            Some(why) if !is_kept() => Err(why),
            _ if is_folder => Ok(Kind::Folder),
            _ if metadata.is_file() => Ok(Kind::File { bytes: metadata.len() }),
            _ if metadata.is_symlink() => {
                self.link(path).ok_or("links that lead out of the folder or nowhere")
            }
            _ => Err("pipes, sockets and devices"),
        };
        let kind = match kind {
            Ok(kind) => kind,
            Err(_) if verdict == Verdict::Ignored && path.ends_with("__pycache__") => return Ok(()),
            Err(why) => {
                self.left_out.entry(why).or_default().push(relative);
                return Ok(());
            }
        };
        ensure!(
            !is_folder || relative.components().count() <= MAX_DEPTH,
            "--code: the folders in {} are nested deeper than the limit of {MAX_DEPTH}: name it in .musterignore",
            PathBuf::from_iter(relative.iter().take(1)).display()
        );
        self.entries.push(Entry { path: relative, mode: metadata.permissions().mode(), kind });
        self.folders += usize::from(is_folder);
        ensure!(self.folders.max(self.entries.len() - self.folders) <= MAX_FILES, too_large(&self.entries));
        if is_folder { self.visit(path, objection) } else { Ok(()) }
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
        (is_dotenv && !is_folder).then_some(DOTENV)
    }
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
        "the code is too large: the limit is {} MiB packed, {} MiB unpacked, {MAX_FILES} files and as many folders, since every pod fetches it from the \
         API server. Name what is not code in .musterignore; put data on a volume, and install packages with spec.setup",
        MAX_PACKED >> 20,
        MAX_UNPACKED >> 20,
    )
}
