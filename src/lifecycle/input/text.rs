//! Text from pods, plans and queues ends up in a status and in terminals, so it is cleaned and bounded here.

use crate::plan::Problem;
use crate::protocol::{Failure, names_exception};
use crate::scheduling::kueue::Admission;

/// An Event's note may have 1 kB.
pub const MAX_NOTE: usize = 1000;

pub fn problems(problems: &[Problem]) -> String {
    problems.iter().take(5).map(Problem::to_string).collect::<Vec<_>>().join("; ")
}

pub fn not_admitted(admission: &Admission) -> String {
    match admission {
        Admission::Evicted(why) => format!("evicted by Kueue: {why}"),
        Admission::Waiting(why) if !why.is_empty() => why.clone(),
        _ => "Kueue has not admitted it yet".into(),
    }
}

/// Adds the line of `output` that is most likely to say why, if there is one.
pub fn with_reason(what: String, output: &str) -> String {
    match telling_line(output) {
        Some(why) => format!("{what}: {why}"),
        None => what,
    }
}

/// The last line that names an exception, or else the last with a word. Warnings at exit often follow a traceback.
pub fn telling_line(output: &str) -> Option<&str> {
    let mut lines = output.lines().map(str::trim);
    lines
        .clone()
        .rfind(|line| names_exception(line))
        .or_else(|| lines.rfind(|line| line.contains(char::is_alphanumeric)))
}

/// One printable line.
pub fn line(text: &str) -> String {
    note(&printable(text).split_whitespace().collect::<Vec<_>>().join(" "))
}

/// The start of a text, within an Event's limit.
pub fn note(text: &str) -> String {
    let text = printable(text);
    if text.len() > MAX_NOTE {
        format!("{}...", &text[..text.floor_char_boundary(MAX_NOTE - 3)])
    } else {
        text
    }
}

/// The printable end of a process's output.
pub fn last_lines(text: &str) -> String {
    tail(printable(text).trim_end(), Failure::MAX_MESSAGE).into()
}

pub fn tail(text: &str, bytes: usize) -> &str {
    &text[text.ceil_char_boundary(text.len().saturating_sub(bytes))..]
}

/// Without escape sequences, or any control character but newline and tab.
fn printable(text: &str) -> String {
    // Line by line, so that a sequence which is never closed cannot swallow the rest.
    let plain = |line| {
        let letters = anstream::adapter::strip_str(line).flat_map(str::chars);
        letters.filter(|letter| !letter.is_control() || *letter == '\t').collect::<String>()
    };
    text.split('\n').map(plain).collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_telling_line_is_the_exception_whatever_follows_it() {
        let traceback =
            "[rank1]:     x = 1 / 0\n[rank1]:         ^^^^^\n[rank1]: ZeroDivisionError: division by zero";
        let output = format!("{traceback}\nWarning: destroy_process_group() was not called");
        assert_eq!(telling_line(&output), Some("[rank1]: ZeroDivisionError: division by zero"));
        assert_eq!(telling_line("no such file\n  ^^^^"), Some("no such file"));
    }

    #[test]
    fn a_pods_text_cannot_drive_a_terminal_or_fill_the_status() {
        assert_eq!(line("\x1b[1;31mred\x1b[0m\r\n\x1b]0;title\x07 \u{9b}next"), "red next");
        assert!(line(&"é".repeat(5000)).len() <= MAX_NOTE);
        let kept = last_lines(&("é".repeat(5000) + "\nthe end\n"));
        assert!(kept.len() <= Failure::MAX_MESSAGE && kept.ends_with("\nthe end"));
    }
}
