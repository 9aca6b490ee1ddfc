//! Spells a job's text so that a terminal shows it, or a shell reads it back, and neither obeys it.

fn drives_terminal(letter: char) -> bool {
    letter.is_control() || matches!(letter, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// The text on one line, with whatever could move the cursor, reorder the line or pass for a space spelt out.
pub fn printable(text: &str) -> String {
    let spell = |letter: char| match letter {
        '\t' => "    ".into(),
        '\u{a0}' | '\u{200b}' | '\u{feff}' => letter.escape_default().to_string(),
        _ if drives_terminal(letter) => letter.escape_default().to_string(),
        _ => letter.to_string(),
    };
    text.chars().map(spell).collect()
}

/// One line that bash splits into exactly these words.
pub fn command_line(words: &[String]) -> String {
    words.iter().map(|word| quote(word)).collect::<Vec<_>>().join(" ")
}

fn quote(word: &str) -> String {
    if !word.is_empty()
        && word.chars().all(|letter| letter.is_alphanumeric() || "-_./:=,+@%".contains(letter))
    {
        return word.into();
    }
    if !word.contains(drives_terminal) {
        return format!("'{}'", word.replace('\'', r"'\''"));
    }
    let spell = |letter: char| match letter {
        '\n' | '\t' | '\\' | '\'' => letter.escape_default().to_string(),
        _ if drives_terminal(letter) => {
            letter.to_string().bytes().map(|byte| format!("\\x{byte:02x}")).collect()
        }
        _ => letter.to_string(),
    };
    format!("$'{}'", word.chars().map(spell).collect::<String>())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bash_reads_a_command_line_back() {
        let words =
            ["a=b", "", "it's", "$HOME `x` *", "two\nlines\\ '", "\u{1b}[2J\u{9b}1", "日本", "~", "#"];
        let line = command_line(&words.map(String::from));
        assert_eq!(printable(&line), line);
        let script = format!(r"printf '%s\0' {line}");
        let output = std::process::Command::new("bash").args(["-c", &script]).output().unwrap();
        assert_eq!(String::from_utf8(output.stdout).unwrap(), words.join("\0") + "\0");
    }
}
