//! Which checkpoint a start resumes from, where the job gives a pattern.

use std::path::Path;
use std::time::SystemTime;

use glob::MatchOptions;

use super::Start;
use crate::agent::coordination::Resumption;
use crate::agent::threads;
use crate::protocol::{CHECKPOINT_VARIABLE, Checkpoint, Launch, Text, Variable};

/// After this many false starts, the fault is hardly the checkpoints'.
const MOST_SKIPPED: u32 = 2;
/// Words with which programs name a checkpoint that they are still writing.
const TEMPORARY: [&str; 9] =
    ["tmp", "temp", "part", "partial", "incomplete", "unfinished", "new", "lock", "writing"];

struct Match {
    path: String,
    modified: SystemTime,
}

impl Start {
    /// Only replica 0 does this.
    pub(super) async fn choose_resumption(&self, false_starts: u32) -> Resumption {
        let mut settings = self.context.settings.orders.checkpoints.clone();
        // Ray's workers have checkpoints of Ray's own.
        settings.manual |= !self.context.settings.orders.work.daemon.is_empty();
        let skipped = false_starts.min(MOST_SKIPPED);
        let checkpoint = match &settings.pattern {
            Some(pattern) => self.find_checkpoint(pattern, skipped).await,
            None => None,
        };
        Resumption { settings, skipped, checkpoint }
    }

    async fn find_checkpoint(&self, pattern: &Text, skipped: u32) -> Option<Checkpoint> {
        let (env, log) = (self.environment(), &self.context.log);
        let pattern = pattern.resolve(&self.facts, &|name| env.get(name).map(String::as_str)).ok()?;
        let wanted = pattern.clone();
        let matches = threads::run("checkpoints", move || list(&wanted)).await?;
        let checkpoint = choose(&pattern, matches, skipped);
        match &checkpoint {
            Some(Checkpoint { path, .. }) => log.say(format_args!("resuming from {path:?}")),
            None if self.facts.restarts > 0 => {
                log.say(format_args!("starting over, since nothing matches {pattern:?}"))
            }
            None => {}
        }
        checkpoint
    }
}

impl Resumption {
    /// The launch with the checkpoint's variable and, if it is the one that the ranks get, its arguments.
    pub fn applied_to(&self, launch: &Launch, has_arguments: bool) -> Launch {
        let mut launch = launch.clone();
        if let Some(checkpoint) = &self.checkpoint {
            launch.env.insert(0, Variable::new(CHECKPOINT_VARIABLE, Text::literal(&checkpoint.path)));
            if has_arguments {
                launch.command.extend(self.settings.resume_args.clone());
            }
        }
        launch
    }
}

fn list(pattern: &str) -> Vec<Match> {
    let options = MatchOptions { require_literal_leading_dot: true, ..MatchOptions::new() };
    let read = |path: &Path| {
        Some(Match { path: path.to_str()?.into(), modified: path.metadata().ok()?.modified().ok()? })
    };
    glob::glob_with(pattern, options).into_iter().flatten().flatten().filter_map(|path| read(&path)).collect()
}

/// The match with the highest numbers, or the newest if some have none. It skips no further than to the oldest.
fn choose(pattern: &str, mut matches: Vec<Match>, skipped: u32) -> Option<Checkpoint> {
    let is_wildcard = |letter: char| "*?[]".contains(letter);
    let fixed = |end: Option<&str>| end.unwrap_or_default().len();
    // The glob gives paths without a leading `./`.
    let pattern = pattern.trim_start_matches("./").trim_end_matches('/');
    let (before, after) =
        (fixed(pattern.split(is_wildcard).next()), fixed(pattern.rsplit(is_wildcard).next()));
    let varying = |path: &str| -> String {
        let path = path.trim_start_matches("./");
        path.get(before..path.len().saturating_sub(after)).unwrap_or_default().into()
    };
    let numbers = |path: &str| -> Vec<u64> {
        varying(path).split(|letter: char| !letter.is_ascii_digit()).flat_map(str::parse).collect()
    };
    matches.retain(|found| !(pattern.ends_with('*') && is_temporary(&varying(&found.path))));
    let all_have_numbers = matches.iter().all(|found| !numbers(&found.path).is_empty());
    matches.sort_by_cached_key(|found| (all_have_numbers.then(|| numbers(&found.path)), found.modified));
    let Match { path, .. } = matches.into_iter().rev().take(skipped as usize + 1).next_back()?;
    let step = if let [step] = numbers(&path)[..] { Some(step) } else { None };
    Some(Checkpoint { path, step })
}

fn is_temporary(varying: &str) -> bool {
    let name = varying.rsplit('/').next().unwrap_or_default().to_lowercase();
    let mut words = name.split(|letter: char| !letter.is_ascii_alphabetic());
    name.ends_with('~') || words.any(|word| TEMPORARY.contains(&word))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// The paths are in the order in which they were written.
    fn chosen(pattern: &str, paths: &str, skipped: u32) -> Option<(String, Option<u64>)> {
        let found = |(path, age): (&str, u64)| Match {
            path: path.into(),
            modified: SystemTime::UNIX_EPOCH + Duration::from_secs(age),
        };
        let matches = paths.split_whitespace().zip(0..).map(found).collect();
        choose(pattern, matches, skipped).map(|checkpoint| (checkpoint.path, checkpoint.step))
    }

    #[test]
    fn the_highest_number_wins_and_otherwise_the_newest() {
        for (pattern, paths, path, step) in [
            ("/r7/step-*", "/r7/step-100 /r7/step-99", "/r7/step-100", Some(100)),
            ("./s*.h5", "s10.h5 s9.h5", "s10.h5", Some(10)),
            ("/c/*.pt", "/c/e2-s10.pt /c/e1-s900.pt", "/c/e2-s10.pt", None),
            ("/c/*.pt", "/c/9.pt /c/last.pt", "/c/last.pt", None),
            ("/c/*/model", "/c/20/model /c/3/model", "/c/20/model", Some(20)),
            ("/c2/ckpt.pt", "/c2/ckpt.pt", "/c2/ckpt.pt", None),
            (
                "/tmp/*",
                "/tmp/1 /tmp/2.tmp /tmp/3.pt.partial /tmp/4~ /tmp/5.orbax-checkpoint-tmp-9",
                "/tmp/1",
                Some(1),
            ),
        ] {
            assert_eq!(chosen(pattern, paths, 0), Some((path.into(), step)), "{pattern}");
        }
        assert_eq!(chosen("/c/*", "/c/1.tmp", 0), None);
    }

    #[test]
    fn a_fallback_never_leads_to_none() {
        let steps = [0, 1, 2].map(|skipped| chosen("s*", "s1 s2", skipped).unwrap().1);
        assert_eq!(steps, [Some(2), Some(1), Some(1)]);
    }
}
