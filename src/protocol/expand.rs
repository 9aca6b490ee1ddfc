//! `$(NAME)` references, by the kubelet's rules.

/// Replaces each `$(NAME)` that `lookup` knows, and each `$$` by `$`. Anything else stays as it is.
pub fn expand<'a>(text: &'a str, mut lookup: impl FnMut(&'a str) -> Option<&'a str>) -> Vec<&'a str> {
    let mut pieces = Vec::new();
    let mut rest = text;
    // Past the last `)` no reference can close; knowing that keeps a run of `$(` from costing its square.
    let unclosed = text.len() - text.rfind(')').map_or(0, |at| at + 1);
    while let Some(at) = rest.find('$') {
        pieces.push(&rest[..at]);
        rest = &rest[at..];
        let closable = rest.starts_with("$(") && rest.len() > unclosed;
        let (piece, length) = match closable.then(|| rest.find(')')).flatten() {
            Some(end) => (lookup(&rest[2..end]).unwrap_or(&rest[..=end]), end + 1),
            None if rest.starts_with("$$") => ("$", 2),
            None => ("$", 1),
        };
        pieces.push(piece);
        rest = &rest[length..];
    }
    pieces.push(rest);
    pieces
}

/// The names that `text` refers to.
pub fn references(text: &str) -> Vec<&str> {
    let mut names = Vec::new();
    expand(text, |name| {
        names.push(name);
        None
    });
    names
}

/// What to put in a container's command or variable for the process to receive exactly `text`.
pub fn escape(text: &str) -> String {
    text.replace('$', "$$")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn expanded(text: &str) -> String {
        expand(text, |name| (name == "A").then_some("$(A)1")).concat()
    }

    #[test]
    fn follows_the_kubelet() {
        for (text, result) in [
            ("x$(A)y$(A)", "x$(A)1y$(A)1"),
            ("$(B) $A ${A}", "$(B) $A ${A}"),
            ("$$(A) $$ $$$(A)", "$(A) $ $$(A)1"),
            ("$(A", "$(A"),
            ("$($$", "$($"),
            ("$(x$(A))", "$(x$(A))"),
            ("é$", "é$"),
        ] {
            assert_eq!(expanded(text), result, "{text}");
            assert_eq!(expanded(&escape(text)), text);
        }
    }

    #[test]
    fn escaped_references_do_not_count() {
        assert_eq!(references("$(A) $$(B) $(C)"), ["A", "C"]);
    }
}
