//! Carries one process's output to the log in whole lines, and remembers the last of them.

use std::io;
use std::os::fd::OwnedFd;
use std::pin::pin;
use std::time::Duration;

use rustix::buffer::spare_capacity;
use tokio::net::unix::pipe;
use tokio::sync::watch;

use super::archive::LogFile;
use super::log::{Author, Log, Permit, Stream, extend_tail};
use super::redraw::Cursor;
use crate::agent::clock::{now, until};
use crate::agent::coordination::Time;
use crate::protocol::Failure;

/// What a pipe holds, unless its writer asks for more.
const CHUNK: usize = 64 << 10;
/// A line is passed on unfinished when it is this long, or this old.
const LONGEST_LINE: usize = 256 << 10;
const OLDEST_LINE: Duration = Duration::from_secs(1);
/// How often a progress bar's state becomes a line.
const BAR_PERIOD: Duration = Duration::from_secs(5);

/// Sees the bytes of each of the two streams as they come, and no bytes when the process has exited.
pub type Observer = Box<dyn FnMut(usize, &[u8])>;

pub struct Output {
    pipes: [Pipe; 2],
    sink: Sink,
    observe: Observer,
    /// Makes [`Log::flush`] wait for this output.
    _writer: watch::Receiver<()>,
    tail: Vec<u8>,
}

/// Where a process's output goes.
pub struct Sink {
    pub log: Log,
    pub author: Author,
    pub file: Option<LogFile>,
    pub unfinished: Unfinished,
}

/// What becomes of a line that has no end yet.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Unfinished {
    AsWritten,
    /// A progress bar's state becomes a line of its own.
    BarAsLine,
    /// It goes out at once, since someone may be waiting to answer it.
    Prompt,
}

impl Sink {
    fn write(&self, stream: Stream, bytes: Vec<u8>, permit: Permit) {
        if bytes.is_empty() {
            return;
        }
        if let Some(file) = &self.file {
            file.write(&bytes);
        }
        self.log.write(stream, self.author, bytes, permit);
    }
}

#[derive(Default)]
struct Pipe {
    stream: Stream,
    reader: Option<pipe::Receiver>,
    held: Vec<u8>,
    cursor: Cursor,
    /// Since when it has held an unfinished line.
    since: Option<Time>,
}

impl Output {
    pub fn new(files: [OwnedFd; 2], sink: Sink, observe: Observer) -> io::Result<Self> {
        let [out, err] = files.map(pipe::Receiver::from_owned_fd);
        let pipe = |stream, reader| Pipe { stream, reader: Some(reader), ..Pipe::default() };
        let pipes = [pipe(Stream::Out, out?), pipe(Stream::Err, err?)];
        Ok(Self { pipes, observe, _writer: sink.log.pending.subscribe(), sink, tail: Vec::new() })
    }

    /// Carries output until the process exits, then what it left in the pipes.
    /// That does not wait for them to close: its children may hold them, and blame goes by who is first.
    pub async fn until<T>(&mut self, exit: impl Future<Output = T>) -> T {
        let mut exit = pin!(exit);
        let exited = loop {
            tokio::select! {
                biased;
                exited = &mut exit => break exited,
                () = self.carry() => {}
            }
        };
        for index in 0..2 {
            let reader = self.pipes[index].reader.as_ref();
            let waiting = reader.and_then(|reader| rustix::io::ioctl_fionread(reader).ok()).unwrap_or(0);
            if waiting > 0 {
                self.read(index, waiting as usize, None);
            }
            (self.observe)(index, &[]);
        }
        exited
    }

    /// Carries output until nobody can write any more.
    pub async fn finish(mut self) {
        while self.pipes.iter().any(|pipe| pipe.reader.is_some()) {
            self.carry().await;
        }
    }

    pub fn last_lines(&self) -> String {
        last_lines(&self.tail)
    }

    pub fn tail(&self) -> &[u8] {
        &self.tail
    }

    async fn carry(&mut self) {
        let [out, err] = &self.pipes;
        let (index, readable) = tokio::select! {
            readable = out.ready(self.sink.unfinished) => (0, readable),
            readable = err.ready(self.sink.unfinished) => (1, readable),
        };
        let permit = self.sink.log.permit().await;
        if readable {
            self.read(index, CHUNK, permit);
        } else {
            let pipe = &mut self.pipes[index];
            let mut unfinished = pipe.release(pipe.held.len());
            if self.sink.unfinished == Unfinished::BarAsLine && unfinished.contains(&b'\r') {
                unfinished = last_state(&unfinished);
            }
            self.sink.write(pipe.stream, unfinished, permit);
        }
    }

    fn read(&mut self, index: usize, most: usize, permit: Permit) {
        let pipe = &mut self.pipes[index];
        let Some(reader) = &pipe.reader else { return };
        let before = pipe.held.len();
        pipe.held.reserve_exact(most);
        // Read directly: just after an exit, tokio may not yet know that the pipe is readable.
        let complete = match rustix::io::read(reader, spare_capacity(&mut pipe.held)) {
            Err(rustix::io::Errno::AGAIN | rustix::io::Errno::INTR) => {
                reader.try_io(|| Err::<(), _>(io::ErrorKind::WouldBlock.into())).ok();
                return;
            }
            Ok(0) | Err(_) => {
                pipe.reader = None;
                if before > 0 && self.sink.author != Author::Only {
                    pipe.held.push(b'\n');
                }
                pipe.held.len()
            }
            Ok(_) => {
                (self.observe)(index, &pipe.held[before..]);
                if self.sink.unfinished == Unfinished::BarAsLine {
                    pipe.cursor.flatten(&mut pipe.held, before);
                }
                let fresh = &pipe.held[before..];
                extend_tail(&mut self.tail, fresh);
                match fresh.iter().rposition(|byte| *byte == b'\n') {
                    Some(end) => before + end + 1,
                    None if pipe.held.len() >= LONGEST_LINE => pipe.held.len(),
                    None => 0,
                }
            }
        };
        self.sink.write(pipe.stream, pipe.release(complete), permit);
    }
}

impl Pipe {
    /// Waits until there is something to read (true), or an unfinished line is due (false).
    async fn ready(&self, unfinished: Unfinished) -> bool {
        let Some(reader) = &self.reader else { return std::future::pending().await };
        let patience = match unfinished {
            Unfinished::Prompt => Duration::ZERO,
            Unfinished::BarAsLine if self.held.contains(&b'\r') => BAR_PERIOD,
            Unfinished::BarAsLine | Unfinished::AsWritten => OLDEST_LINE,
        };
        tokio::select! {
            biased;
            () = until(self.since.map(|since| since + patience)) => false,
            _ = reader.readable() => true,
        }
    }

    /// Gives up the first bytes that it holds.
    fn release(&mut self, length: usize) -> Vec<u8> {
        let mut released = Vec::new();
        if length > 0 {
            let rest = self.held.split_off(length);
            released = std::mem::replace(&mut self.held, rest);
            self.since = None;
        }
        if !self.held.is_empty() {
            self.since.get_or_insert_with(now);
        }
        released
    }
}

/// A progress bar's last state, as a line. A terminal would have drawn it over those before.
fn last_state(bar: &[u8]) -> Vec<u8> {
    let state = as_shown(&String::from_utf8_lossy(bar));
    if state.is_empty() { Vec::new() } else { (state + "\n").into() }
}

/// The end of some output as plain text that fits a failure's message.
pub fn last_lines(output: &[u8]) -> String {
    let text = plain_text(output);
    let excess = text.len().saturating_sub(Failure::MAX_MESSAGE);
    let mut starts = std::iter::once(0).chain(text.match_indices('\n').map(|(at, _)| at + 1));
    match starts.find(|start| *start >= excess) {
        Some(start) => text[start..].to_owned(),
        // Of one long line, the start says the most.
        None => text
            .lines()
            .last()
            .map_or("", |line| &line[..line.floor_char_boundary(Failure::MAX_MESSAGE)])
            .into(),
    }
}

/// Output as a terminal leaves it, less the empty lines.
pub fn plain_text(output: &[u8]) -> String {
    Vec::from_iter(String::from_utf8_lossy(output).lines().map(as_shown).filter(|line| !line.is_empty()))
        .join("\n")
}

/// A line as a terminal leaves it: a progress bar's last state, without colours or other controls.
fn as_shown(line: &str) -> String {
    let last = line.rsplit('\r').find(|state| !state.trim().is_empty()).unwrap_or("");
    let mut plain = anstream::adapter::strip_str(last).to_string();
    plain.retain(|letter| letter == '\t' || !letter.is_control());
    plain.trim_end().to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn last_lines_are_plain_text() {
        let output = b"10%\r20%\r\n\n  \x1b[1;31mValueError\x1b[0m: \xff\x07bad\n";
        assert_eq!(last_lines(output), "20%\n  ValueError: \u{fffd}bad");
    }

    #[test]
    fn last_lines_are_whole_and_fit_a_message() {
        let many = last_lines(format!("{}end\n", "éééé\n".repeat(1000)).as_bytes());
        assert!(many.starts_with("éééé\n") && many.ends_with("\nend"));
        assert!((1000..=Failure::MAX_MESSAGE).contains(&many.len()));
        let long = last_lines(format!("before\nError: {}", "é".repeat(1000)).as_bytes());
        assert!(long.starts_with("Error: é") && long.len() <= Failure::MAX_MESSAGE);
    }
}
