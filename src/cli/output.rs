//! Writing for people: colour on a terminal, plain text in a pipe, and a job's text kept as text.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};

use anstyle::{AnsiColor, Style};
use serde::Serialize;

use crate::api::Phase;
use crate::client::phase_name;
pub use crate::terminal_text::printable;

pub const STRONG: Style = Style::new().bold();
pub const FAINT: Style = Style::new().dimmed();
pub const GOOD: Style = AnsiColor::Green.on_default().bold();
pub const WARNING: Style = AnsiColor::Yellow.on_default().bold();
pub const BAD: Style = AnsiColor::Red.on_default().bold();

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
pub enum Format {
    /// A screen for people
    #[default]
    Text,
    /// The same facts, whole
    Json,
}

pub const CLEAR_SCREEN: &str = "\x1b[H\x1b[J";
const CLEAR_LINE: &str = "\r\x1b[K";

/// The text in a style. [`print_styled`] and [`print_stderr`] take it out again where there is no colour.
pub fn paint(style: Style, text: impl Display) -> String {
    format!("{style}{text}{style:#}")
}

/// A phase's name in its colour.
pub fn phase(phase: Option<Phase>) -> String {
    let style = match phase {
        Some(Phase::Running | Phase::Succeeded) => GOOD,
        Some(Phase::Failed) => BAD,
        _ => WARNING,
    };
    paint(style, phase_name(phase))
}

/// Whether a stream is a terminal that can redraw.
pub fn is_screen(stream: &impl IsTerminal) -> bool {
    stream.is_terminal() && std::env::var_os("TERM").is_none_or(|term| term != "dumb")
}

/// Writes exactly these bytes to standard output. Unlike `println!`, it does not panic on a closed pipe.
pub fn print(text: impl AsRef<[u8]>) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    stdout.write_all(text.as_ref())?;
    stdout.flush()
}

pub fn print_json(value: impl Serialize) -> io::Result<()> {
    print(format!("{:#}\n", serde_json::json!(value)))
}

pub fn print_styled(text: impl Display) -> io::Result<()> {
    let mut stdout = anstream::stdout();
    write!(stdout, "{text}")?;
    stdout.flush()
}

/// Writes to standard error, where a failure to write cannot be reported.
pub fn print_stderr(text: impl Display) {
    let _ = anstream::stderr().write_all(text.to_string().as_bytes());
}

/// Puts text in place of the last line of standard error, if that is a screen. Empty text clears the line.
pub fn print_transient(text: &str) {
    if is_screen(&io::stderr()) {
        let _ = io::stderr().write_all(CLEAR_LINE.as_bytes());
        print_stderr(paint(FAINT, printable(text)));
    }
}

/// Writes `heading: message` as one line of standard error.
pub fn print_message(style: Style, heading: &str, message: impl Display) {
    let heading = paint(style, format!("{heading}:"));
    print_stderr(format!("{heading} {}\n", printable(&message.to_string())));
}

pub fn note(message: impl Display) {
    print_message(STRONG, "muster", message);
}

/// Aligned rows, the header first, or nothing if there are none.
pub fn table<'a>(
    header: impl IntoIterator<Item = &'a str>,
    rows: Vec<impl IntoIterator<Item = String>>,
) -> Vec<String> {
    if rows.is_empty() {
        return Vec::new();
    }
    let header = Vec::from_iter(header.into_iter().map(printable));
    let mut widths = vec![0; header.len()];
    let rows = rows.into_iter().map(|row| row.into_iter().map(|cell| printable(&cell)).collect());
    let rows: Vec<Vec<_>> = std::iter::once(header).chain(rows).collect();
    for row in &rows {
        widths.iter_mut().zip(row).for_each(|(width, cell)| *width = cell.chars().count().max(*width));
    }
    let line = |row: &Vec<String>| {
        let cells = row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}  "));
        String::from_iter(cells).trim_end().to_owned()
    };
    rows.iter().map(line).collect()
}

/// A table as text, with its header in bold.
pub fn with_strong_header(table: Vec<String>) -> String {
    let styled = |(index, line): (usize, String)| if index == 0 { paint(STRONG, line) } else { line } + "\n";
    table.into_iter().enumerate().map(styled).collect()
}

/// The text, with its end cut off if it has more than this many characters.
pub fn cut(text: &str, most: usize) -> String {
    if text.chars().nth(most).is_none() {
        return text.into();
    }
    String::from_iter(text.chars().take(most.saturating_sub(3))) + "..."
}

pub fn yaml(value: &impl Serialize) -> anyhow::Result<String> {
    // A folded line is hard to search for, and to compare.
    let options = serde_saphyr::ser_options! { prefer_block_scalars: false };
    Ok(serde_saphyr::to_string_with_options(value, options)?)
}

/// A span of time in its two largest units, such as `3h12m`.
pub fn span(seconds: i64) -> String {
    match seconds.max(0) {
        seconds @ ..60 => format!("{seconds}s"),
        60..3600 => format!("{}m{}s", seconds / 60, seconds % 60),
        3600..86_400 => format!("{}h{}m", seconds / 3600, seconds % 3600 / 60),
        _ => format!("{}d{}h", seconds / 86_400, seconds % 86_400 / 3600),
    }
}

/// Such as `1.2 MiB`.
pub fn size(bytes: u64) -> String {
    match bytes {
        ..1024 => format!("{bytes} B"),
        1024..0x10_0000 => format!("{} KiB", bytes >> 10),
        0x10_0000..0x4000_0000 => format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20)),
        _ => format!("{:.1} GiB", bytes as f64 / f64::from(1 << 30)),
    }
}

/// `1 replica`, `2 replicas`.
pub fn count(number: impl Display, noun: &str) -> String {
    let number = number.to_string();
    let ending = match noun {
        _ if number == "1" => "",
        "process" => "es",
        _ => "s",
    };
    format!("{number} {noun}{ending}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spans_keep_two_units() {
        assert_eq!([-3, 59, 61, 3660, 90_000].map(span), ["0s", "59s", "1m1s", "1h1m", "1d1h"]);
    }
}
