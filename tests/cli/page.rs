//! A page of the manual, read as files to write and commands to run. The cluster tests use it too.

use std::collections::VecDeque;
use std::fs;
use std::path::Path;

use super::ran::Ran;

/// A page's prose, and its fenced blocks with their languages.
pub fn split(page: &Path) -> (String, Vec<(String, String)>) {
    let (mut prose, mut blocks) = (String::new(), Vec::<(String, String)>::new());
    let mut indent = None;
    for line in fs::read_to_string(page).unwrap().lines() {
        match (line.trim_start().strip_prefix("```"), indent) {
            (Some(language), None) => {
                indent = line.find('`');
                blocks.push((language.into(), String::new()));
            }
            (Some(_), Some(_)) => indent = None,
            (None, Some(indent)) => {
                blocks.last_mut().unwrap().1 += &format!("{}\n", line.get(indent..).unwrap_or(""))
            }
            (None, None) => prose += &format!("{line}\n"),
        }
    }
    (prose, blocks)
}

/// A block is a file if its first line is a comment such as `# job.yaml`.
pub fn file_name(block: &str) -> Option<&str> {
    block.lines().next()?.strip_prefix("# ").filter(|name| name.contains('.') && !name.contains(' '))
}

/// Dropping it fails the test if one of its blocks of commands has not been taken.
pub struct Page {
    /// Names and contents.
    pub files: Vec<(String, String)>,
    steps: VecDeque<Step>,
}

/// One block of commands.
pub struct Step {
    pub script: String,
    /// What a `console` block shows them to print.
    output: Option<String>,
}

impl Page {
    /// Reads `docs/NAME.md`. Each of its blocks must be a file or commands, so that none goes untested.
    pub fn read(name: &str) -> Self {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("docs/{name}.md"));
        let (mut files, mut steps) = (Vec::new(), VecDeque::new());
        for (language, block) in split(&path).1 {
            match (language.as_str(), file_name(&block)) {
                (_, Some(file)) => files.push((file.to_owned(), block)),
                ("sh", None) => steps.push_back(Step { script: block, output: None }),
                ("console", None) => {
                    let commands = Vec::from_iter(block.lines().filter_map(|line| line.strip_prefix("$ ")));
                    let output = block.lines().filter(|line| !line.starts_with("$ "));
                    let output = Some(Vec::from_iter(output).join("\n"));
                    steps.push_back(Step { script: commands.join("\n"), output });
                }
                _ => panic!("{name}: neither a file nor commands:\n{block}"),
            }
        }
        Self { files, steps }
    }

    /// The next block of commands, which must have these words.
    #[track_caller]
    pub fn take(&mut self, words: &str) -> Step {
        let step = self.steps.pop_front().expect("the page has no more commands");
        assert!(step.script.contains(words), "the next commands lack {words:?}:\n{}", step.script);
        step
    }
}

impl Drop for Page {
    fn drop(&mut self) {
        let left = Vec::from_iter(self.steps.iter().map(|step| &step.script));
        assert!(left.is_empty() || std::thread::panicking(), "never run: {left:#?}");
    }
}

impl Step {
    /// The commands must have printed each of these, and so must the page if it shows their output.
    #[track_caller]
    pub fn printed(&self, mut ran: Ran, phrases: &[&str]) -> Ran {
        for phrase in phrases {
            ran = ran.says(phrase);
            assert!(
                self.output.as_ref().is_none_or(|shown| shown.contains(phrase)),
                "the page lacks {phrase:?}"
            );
        }
        ran
    }
}
