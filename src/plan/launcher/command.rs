//! The user's command: its options, and how hyperparameters join it.

use super::reader::{Call, InlineShell, Place, Program, Reading, base_name};
use super::{Findings, Request};
use crate::api::TrainingJobSpec;
use crate::plan::hyperparameters;
use crate::protocol::Text;

impl Call {
    /// Whether it is given any of these options.
    pub fn has(&self, names: &[&str]) -> bool {
        self.rest.iter().any(|word| names.iter().any(|name| is_option(word, name)))
    }
}

/// The command's first word, without its folder.
pub fn program_name(spec: &TrainingJobSpec) -> &str {
    spec.command.first().map_or("", |first| base_name(first))
}

pub fn hides_exit_codes(spec: &TrainingJobSpec) -> bool {
    Reading::of(spec).launchers().any(|call| call.program == Program::Torchrun)
}

/// Whether `word` is the option `name`, alone or with `=value`. Python's launchers take `_` for `-`.
pub fn is_option(word: &str, name: &str) -> bool {
    word.split_at_checked(name.len()).is_some_and(|(given, rest)| {
        (rest.is_empty() || rest.starts_with('=')) && given.replace('_', "-") == name.replace('_', "-")
    })
}

/// Whether `word` is an option of mpirun that sets the number of ranks.
pub fn sets_count(word: &str) -> bool {
    ["-n", "-np", "--np", "--n", "-c"].iter().any(|name| is_option(word, name))
}

/// The value of the last `--name value` or `--name=value`.
pub fn option_value<'a>(words: &'a [impl AsRef<str>], name: &str) -> Option<&'a str> {
    let at = words.iter().rposition(|word| is_option(word.as_ref(), name))?;
    words[at].as_ref().split_once('=').map(|(_, value)| value).or_else(|| Some(words.get(at + 1)?.as_ref()))
}

/// The command, its `args` and the hyperparameters in the job's style.
pub fn line(request: &Request, findings: &mut Findings) -> Vec<Text> {
    let arguments = hyperparameters::arguments(request.hyperparameters, request.spec, findings);
    followed_by(request.spec, arguments, findings)
}

/// The command and its `args`, then `arguments` as literal text.
pub fn followed_by(spec: &TrainingJobSpec, arguments: Vec<String>, findings: &mut Findings) -> Vec<Text> {
    let mut line: Vec<_> = spec.command.iter().chain(&spec.args).map(|word| Text::user(word)).collect();
    if !arguments.is_empty()
        && let Some(shell) = Reading::of(spec).shell
    {
        check_passes_words_on(&shell, findings);
        // The first word after the string is `$0`, which `$@` leaves out. A wrapped script may allow for that.
        let reads_zero =
            shell.place != Place::First && ["$0", "${0"].iter().any(|zero| shell.script.contains(zero));
        line.extend((!shell.has_words && !reads_zero).then(|| Text::literal(shell.name)));
    }
    line.extend(arguments.into_iter().map(Text::Literal));
    line
}

fn check_passes_words_on(shell: &InlineShell, findings: &mut Findings) {
    let message = "a shell drops the words after its -c string, and so the hyperparameters: \
                   add \"$@\" to the string, or set hyperparameterFormat.style to None";
    match shell.place {
        _ if shell.script.contains("$@") || shell.script.contains("${@") => {}
        Place::First => findings.refuse("spec.command", message),
        _ => findings.warn("spec.command", message),
    }
}

/// The advice for a whole command line written as one word, if the command looks like one.
pub fn unsplit(spec: &TrainingJobSpec) -> Option<String> {
    let words = shlex::split(spec.command.first()?).filter(|words| words.len() > 1)?;
    let fix = format!("write `command: {words:?}`, or put `sh, -c` before it");
    Some(format!("each item is one word, so this would be a program with spaces in its name: {fix}"))
}

pub fn check_first_word(spec: &TrainingJobSpec, findings: &mut Findings) {
    let Some(message) = unsplit(spec) else { return };
    let start = spec.command.first().and_then(|first| first.split_whitespace().next()).unwrap_or_default();
    // A path may really hold a space.
    if start.contains('/') || Program::of(start) == Program::Other {
        findings.warn("spec.command[0]", message);
    } else {
        findings.refuse("spec.command[0]", message);
    }
}

#[cfg(test)]
mod tests {
    use crate::plan::fixtures::*;

    #[test]
    fn a_shell_string_must_pass_hyperparameters_on() {
        let spec = |command: &str| format!("command: {command}, hyperparameters: {{lr: 1}}");
        assert_refused(&spec("[bash, -euo, pipefail, -c, python x.py]"), "spec.command", "\"$@\"");
        assert_refused(&spec("[/bin/sh, -ec], args: [python x.py]"), "spec.command", "\"$@\"");
        for (command, after_the_string) in
            [(r#"[sh, -c, 'x "$@"']"#, "sh --lr 1"), (r#"[sh, -c, 'x "$@"', me]"#, "me --lr 1")]
        {
            assert_eq!(started(&planned(&spec(command)), 0, 0).words[3..].join(" "), after_the_string);
        }
        assert_eq!(started(&planned(&spec("[bash, x.sh, -c]")), 0, 0).words.join(" "), "bash x.sh -c --lr 1");
        planned(&(spec("[sh, -c, x]") + ", hyperparameterFormat: {style: none}"));

        assert_warned(&spec("[env, A=1, bash, -c, python x.py]"), "spec.command", "\"$@\"");
        for (script, after_the_string) in [(r#"x "$@""#, "sh --lr 1"), (r#"x "$0" "$@""#, "--lr 1")] {
            let plan = planned(&spec(&format!("[env, sh, -c, '{script}']")));
            assert_eq!(started(&plan, 0, 0).words[4..].join(" "), after_the_string);
        }
    }

    #[test]
    fn a_command_line_in_one_word_is_shown_split() {
        let (field, fix) = ("spec.command[0]", r#""train.py"]`"#);
        assert_refused("command: [python train.py]", field, r#"`command: ["python", "train.py"]`"#);
        assert_refused("command: [./run.sh train.py], accelerator: {type: GPU, count: 2}", field, fix);
        assert_warned("command: [/usr/bin/python train.py]", field, fix);
    }
}
