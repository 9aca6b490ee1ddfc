//! Progress bars that move the cursor.
//!
//! Rich, which draws Lightning's bar, redraws it many times a second from a thread of its own, also during a hang.
//! tqdm goes down a line to draw a bar within another, and then up again.

use std::collections::BTreeSet;

use memchr::memmem;

/// Each frame begins by erasing the last, and goes up once for each further line of that.
const ERASE: &[u8] = b"\r\x1b[2K";
const UP: &[u8] = b"\x1b[1A";
const TQDM_UP: &[u8] = b"\x1b[A";

/// Whether some output only draws over what was drawn before, and adds no line.
fn is_redraw(bytes: &[u8]) -> bool {
    bytes.starts_with(ERASE)
        && memchr::memchr_iter(b'\n', bytes).count() <= memmem::find_iter(bytes, UP).count()
}

/// The words of a process's last redraw.
#[derive(Default)]
pub struct Drawn(BTreeSet<String>);

impl Drawn {
    /// Whether some output shows more than that a clock or a spinner has moved.
    pub fn is_news(&mut self, bytes: &[u8]) -> bool {
        if !is_redraw(bytes) {
            return true;
        }
        let text = anstream::adapter::strip_str(&String::from_utf8_lossy(bytes)).to_string();
        let is_fact = |word: &&str| {
            word.contains(|letter: char| letter.is_ascii_alphanumeric()) && word.matches(':').count() != 2
        };
        let before =
            std::mem::replace(&mut self.0, text.split_whitespace().filter(is_fact).map(Into::into).collect());
        !self.0.is_subset(&before)
    }
}

/// Puts nested bars on one line, since a log has no line above.
#[derive(Default)]
pub struct Cursor {
    /// How many lines it has gone up since the last text.
    lines_up: usize,
}

impl Cursor {
    /// Removes from `output[from..]` each move up, and each line break that only undoes one.
    pub fn flatten(&mut self, output: &mut Vec<u8>, from: usize) {
        if is_redraw(&output[from..]) {
            // Otherwise each frame of several bars of Rich's would go into the log.
            output[from..].iter_mut().filter(|byte| **byte == b'\n').for_each(|byte| *byte = b' ');
        }
        if self.lines_up == 0 && memmem::find(&output[from..], TQDM_UP).is_none() {
            return;
        }
        let fresh = output.split_off(from);
        let mut rest = &fresh[..];
        while !rest.is_empty() {
            let length = if rest.starts_with(TQDM_UP) {
                self.lines_up += 1;
                TQDM_UP.len()
            } else if self.lines_up > 0 && rest.starts_with(b"\n") {
                self.lines_up -= 1;
                1
            } else {
                let length = memmem::find(rest, TQDM_UP).unwrap_or(rest.len());
                output.extend_from_slice(&rest[..length]);
                self.lines_up = 0;
                length
            };
            rest = &rest[length..];
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nested_bars_share_a_line_however_their_writes_are_read() {
        let writes =
            ["\router", "\n", "\rin 1", "\x1b[A", "\n", "\rin 2", "\x1b[A", "\router", "\n", "\n", "end\n"];
        for together in 1..=writes.len() {
            let (mut cursor, mut output) = (Cursor::default(), Vec::new());
            for read in writes.chunks(together) {
                let from = output.len();
                output.extend(read.concat().bytes());
                cursor.flatten(&mut output, from);
            }
            assert_eq!(String::from_utf8(output).unwrap(), "\router\n\rin 1\rin 2\router\n\nend\n");
        }
    }

    #[test]
    fn a_bar_that_only_counts_the_time_is_no_sign_of_life() {
        let mut drawn = Drawn::default();
        for (output, is_news) in [
            ("\r\x1b[2K⠋ Epoch 0/1 ━╸━━ 3/8 0:00:02 • 0:00:04", true),
            ("\r\x1b[2K⠙ Epoch 0/1 ━╸━━ 3/8 0:00:03 • 0:00:05", false),
            ("\r\x1b[2Ksaved\n⠙ Epoch 0/1 ━╸━━ 3/8 0:00:03 • 0:00:05", true),
            ("\r\x1b[2K\x1b[1A\x1b[2KEpoch 0/1 3/8\nValidation 1/9", true),
            ("\r\x1b[2K\x1b[1A\x1b[2KEpoch 0/1 3/8\nValidation 1/9", false),
        ] {
            assert_eq!(drawn.is_news(output.as_bytes()), is_news, "{output:?}");
        }
    }
}
