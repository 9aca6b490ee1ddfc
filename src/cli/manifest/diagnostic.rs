//! A problem, with its place in a file.

use crate::cli::output::{BAD, STRONG, WARNING, paint, printable};

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Diagnostic {
    pub(super) file: String,
    pub(super) line: Option<usize>,
    pub is_error: bool,
    pub(super) message: String,
}

impl Diagnostic {
    /// `file:line: error: message`, which editors can follow.
    pub fn show(&self) -> String {
        let line = self.line.map(|line| format!(":{line}")).unwrap_or_default();
        let place = paint(STRONG, format!("{}{line}:", printable(&self.file)));
        let kind = if self.is_error { paint(BAD, "error:") } else { paint(WARNING, "warning:") };
        format!("{place} {kind} {}\n", printable(&self.message))
    }
}
