//! No files of `src` import each other in a circle, a module and its own submodules aside. And the commands know a job
//! only through `client`.

#![allow(clippy::unwrap_used)]

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use regex::Regex;
use syn::visit::{self, Visit};
use syn::{Attribute, ItemMod, ItemUse, UseTree};

/// The segments of a path. A module's name is its path from the crate's root.
type Segments = Vec<String>;

/// What one file says outside its tests.
#[derive(Default)]
struct Module {
    submodules: Vec<String>,
    /// By the name that each is given.
    imports: BTreeMap<String, Segments>,
    /// Those in imports and those in code.
    paths: Vec<Segments>,
}

impl Module {
    fn import(&mut self, mut path: Segments, tree: &UseTree) {
        let (last, alias) = match tree {
            UseTree::Path(next) => {
                return self.import([path, vec![next.ident.to_string()]].concat(), &next.tree);
            }
            UseTree::Group(group) => {
                return group.items.iter().for_each(|tree| self.import(path.clone(), tree));
            }
            UseTree::Glob(_) => return self.paths.push(path),
            UseTree::Name(name) => (&name.ident, None),
            UseTree::Rename(rename) => (&rename.ident, Some(rename.rename.to_string())),
        };
        if last != "self" {
            path.push(last.to_string());
        }
        self.imports.insert(alias.unwrap_or(path.last().unwrap().clone()), path.clone());
        self.paths.push(path);
    }
}

fn is_for_tests(attributes: &[Attribute]) -> bool {
    let is_test =
        |attribute: &Attribute| attribute.parse_args::<syn::Ident>().is_ok_and(|word| word == "test");
    attributes.iter().any(|attribute| attribute.path().is_ident("cfg") && is_test(attribute))
}

impl Visit<'_> for Module {
    fn visit_item_mod(&mut self, item: &ItemMod) {
        if item.content.is_none() && !is_for_tests(&item.attrs) {
            self.submodules.push(item.ident.to_string());
        }
    }

    fn visit_item_use(&mut self, item: &ItemUse) {
        if !is_for_tests(&item.attrs) {
            self.import(Vec::new(), &item.tree);
        }
    }

    fn visit_path(&mut self, path: &syn::Path) {
        if path.segments.len() > 1 {
            self.paths.push(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        }
        visit::visit_path(self, path);
    }
}

fn text_of(source: &Path, module: &[String]) -> String {
    let stem = source.join(if module.is_empty() { "lib".into() } else { module.join("/") });
    fs::read_to_string(stem.with_extension("rs"))
        .or_else(|_| fs::read_to_string(stem.join("mod.rs")))
        .unwrap()
}

fn read_modules(source: &Path) -> BTreeMap<Segments, Module> {
    let (mut modules, mut unread) = (BTreeMap::new(), vec![Segments::new()]);
    while let Some(name) = unread.pop() {
        let mut module = Module::default();
        module.visit_file(&syn::parse_file(&text_of(source, &name)).unwrap());
        unread.extend(
            module.submodules.iter().map(|submodule| [&name[..], std::slice::from_ref(submodule)].concat()),
        );
        modules.insert(name, module);
    }
    modules
}

/// The module that defines what `path` names in the module `from`. A path into another crate leads no further.
fn resolve(modules: &BTreeMap<Segments, Module>, from: &[String], path: &[String]) -> Segments {
    let Some((first, rest)) = path.split_first() else { return from.to_vec() };
    let module = &modules[from];
    match (first.as_str(), module.imports.get(first)) {
        ("crate", _) => resolve(modules, &[], rest),
        ("super", _) => resolve(modules, &from[..from.len() - 1], rest),
        ("self", _) => resolve(modules, from, rest),
        _ if module.submodules.contains(first) => resolve(modules, &[from, &path[..1]].concat(), rest),
        // The guard is for the likes of `use anyhow::anyhow`.
        (_, Some(import)) if import[0] != *first => resolve(modules, from, &[import, rest].concat()),
        _ => from.to_vec(),
    }
}

/// Each group of modules that all reach one another.
fn circles(source: &Path) -> BTreeSet<Vec<String>> {
    let modules = read_modules(source);
    let reached_from = |start: &Segments| {
        let (mut reached, mut unvisited) = (BTreeSet::new(), vec![start.clone()]);
        while let Some(from) = unvisited.pop() {
            for to in modules[&from].paths.iter().map(|path| resolve(&modules, &from, path)) {
                // A submodule may use its parent, which uses it in turn.
                if !from.starts_with(&to) && reached.insert(to.clone()) {
                    unvisited.push(to);
                }
            }
        }
        reached
    };
    let reach: BTreeMap<_, _> = modules.keys().map(|name| (name, reached_from(name))).collect();
    let circle = |name: &Segments| -> Vec<String> {
        reach[name].iter().filter(|other| reach[other].contains(name)).map(|other| other.join("::")).collect()
    };
    modules.keys().map(circle).filter(|circle| !circle.is_empty()).collect()
}

/// Whether code names a status's `progress` as a field, in a pattern or as a key. The training has a field of that name too.
/// This goes by the text, since syn does not look into macros.
fn names_status_progress(code: &str) -> bool {
    let uses =
        r#"\.\s*progress\b|\[\s*"progress"|/progress\b|TrainingJobStatus\s*\{[^{};]*\bprogress\s*[,:}]"#;
    Regex::new(uses).unwrap().is_match(&code.replace("training.progress", ""))
}

/// The modules of the command line that reach past `client` to the operator's own state, each with how.
fn commands_that_bypass_client(source: &Path) -> Vec<String> {
    let mut found = Vec::new();
    for (name, module) in read_modules(source) {
        let path = name.join("::");
        if name.first().is_none_or(|first| first != "cli") {
            continue;
        }
        if names_status_progress(&text_of(source, &name)) {
            found.push(format!("{path} reads status.progress"));
        }
        // `muster run` stands in for the operator, and so decides as that does.
        let is_local_run = name.get(1).is_some_and(|command| command == "run");
        if !is_local_run && module.paths.iter().flatten().any(|segment| segment == "lifecycle") {
            found.push(format!("{path} uses lifecycle"));
        }
    }
    found
}

#[test]
fn the_commands_know_a_job_only_through_client() {
    let found = commands_that_bypass_client(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"));
    assert!(found.is_empty(), "add what these need to JobView: {found:#?}");
}

#[test]
fn each_way_past_client_is_found() {
    let source = tempfile::tempdir().unwrap();
    fs::create_dir(source.path().join("cli")).unwrap();
    for (file, code) in [
        ("lib.rs", "mod cli; mod client;"),
        ("client.rs", "use crate::lifecycle::Pod; fn f() { status.progress.starts; }"),
        ("cli/mod.rs", "mod fine; mod import; mod in_macro; mod key; mod pattern; mod run;"),
        ("cli/fine.rs", "fn f() { row.training.progress; Training { progress }; }"),
        ("cli/import.rs", "use crate::{api, lifecycle::Pod};"),
        ("cli/in_macro.rs", "fn f() { json!(view.status().progress); }"),
        ("cli/key.rs", r#"fn f() { job["status"]["progress"]; }"#),
        ("cli/pattern.rs", "fn f(TrainingJobStatus { run, progress, .. }: TrainingJobStatus) {}"),
        ("cli/run.rs", "use crate::lifecycle::blame;"),
    ] {
        fs::write(source.path().join(file), code).unwrap();
    }
    let expected = [
        "cli::import uses lifecycle",
        "cli::in_macro reads status.progress",
        "cli::key reads status.progress",
        "cli::pattern reads status.progress",
    ];
    assert_eq!(commands_that_bypass_client(source.path()), expected);
}

#[test]
fn no_files_import_each_other_in_a_circle() {
    let circles = circles(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"));
    assert!(circles.is_empty(), "{circles:#?}");
}

#[test]
fn a_circle_is_found_through_a_re_export_and_not_through_a_parent_or_a_test() {
    let source = tempfile::tempdir().unwrap();
    for (file, code) in [
        ("lib.rs", "mod a; mod b; mod c; pub use self::{a::A, c::C}; struct Shared;"),
        ("a.rs", "use super::b::{self, B}; use crate::C; pub struct A;"),
        ("b.rs", "pub struct B(crate::A);"),
        ("c.rs", "use super::Shared; pub struct C; #[cfg(test)] mod tests { use crate::a::A; }"),
    ] {
        fs::write(source.path().join(file), code).unwrap();
    }
    assert_eq!(Vec::from_iter(circles(source.path())), [["a", "b"]]);
}
