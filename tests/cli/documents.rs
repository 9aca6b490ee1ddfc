//! The examples and the manual: every job in them is valid, and every link leads somewhere.

use std::fs;
use std::path::{Path, PathBuf};

use crate::page::{file_name, split};
use crate::support::{Folder, ROOT};

fn pages() -> Vec<PathBuf> {
    let mut pages = Vec::new();
    let mut folders = vec![Path::new(ROOT).join("docs"), Path::new(ROOT).join("examples")];
    while let Some(folder) = folders.pop() {
        let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
        paths.for_each(|path| if path.is_dir() { folders.push(path) } else { pages.push(path) });
    }
    pages.extend(fs::read_dir(ROOT).unwrap().map(|entry| entry.unwrap().path()));
    pages.retain(|path| path.extension().is_some_and(|end| end == "md"));
    pages
}

#[test]
fn every_example_is_valid() {
    let ran = Folder::new().muster(&format!("validate -R -f '{ROOT}/examples'")).exits(0);
    assert!(!ran.out.lines().last().unwrap().starts_with("0 valid"), "{}", ran.out);
}

/// The manifest that a block of YAML is or is part of, unless it configures the chart or another tool.
fn as_manifest(block: &str) -> Option<String> {
    const FOREIGN: [&str; 7] = [
        "apiVersion: kubeflow",
        "apiVersion: jobset",
        "apiVersion: v1",
        "accelerators:",
        "watchNamespaces:",
        "integrations:",
        "resources: [../",
    ];
    let block = if file_name(block).is_some() { block.split_once('\n').unwrap().1 } else { block };
    let head = "apiVersion: muster.dev/v1alpha1\nkind: TrainingJob\nmetadata: {name: a}\n\
                spec:\n  image: a\n  command: [python, a.py]\n";
    match block.strip_prefix("spec:\n") {
        _ if FOREIGN.iter().any(|start| block.starts_with(start)) => None,
        _ if block.starts_with("apiVersion:") => Some(block.into()),
        Some(fields) => Some(format!("{head}{fields}")),
        None => Some(format!("{head}  {}", block.replace('\n', "\n  "))),
    }
}

#[test]
fn every_job_in_the_manual_is_valid() {
    let mut jobs = 0;
    for page in pages() {
        let blocks = split(&page).1.into_iter().filter(|(language, _)| language == "yaml");
        for manifest in blocks.filter_map(|(_, block)| as_manifest(&block)) {
            let ran = Folder::new().pipe(&manifest, "validate -f -");
            assert_eq!(ran.code, Some(0), "{}:\n{manifest}\n{}", page.display(), ran.out);
            jobs += 1;
        }
    }
    assert!(jobs > 0);
}

/// The anchors that GitHub gives a page's headings.
fn anchors(page: &Path) -> Vec<String> {
    let slug = |heading: &str| {
        let kept = heading
            .trim_start_matches('#')
            .trim()
            .chars()
            .filter(|letter| letter.is_alphanumeric() || " -_".contains(*letter));
        kept.collect::<String>().to_lowercase().replace(' ', "-")
    };
    split(page).0.lines().filter(|line| line.starts_with('#')).map(slug).collect()
}

#[test]
fn every_relative_link_resolves() {
    let (mut links, mut broken) = (0, Vec::new());
    for page in pages() {
        let prose = split(&page).0;
        let outside_code: String = prose.split('`').step_by(2).collect();
        let targets = outside_code.split("](").skip(1).filter_map(|rest| rest.split([')', ' ']).next());
        for target in targets.filter(|target| !target.contains(':')) {
            let (file, anchor) = target.split_once('#').unwrap_or((target, ""));
            let file = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let has_headings = !anchor.is_empty() && file.extension().is_some_and(|end| end == "md");
            if !file.exists() || (has_headings && !anchors(&file).iter().any(|known| known == anchor)) {
                broken.push(format!("{}: {target}", page.display()));
            }
            links += 1;
        }
    }
    assert!(links > 0 && broken.is_empty(), "{broken:#?}");
}
