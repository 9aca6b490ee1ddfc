//! The remote shell's calling end, which takes ssh's command line.

use std::io;

use anyhow::{Context, Result, bail};
use futures::StreamExt;
use tokio::io::{AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::{Mutex, Notify};

use super::remote::{CHUNK, Piece};
use super::{Call, PASSED_ON, call, own_root};
use crate::agent::net::{frames, receive, send};
use crate::agent::system::catch_signals;

/// The options of ssh that take a value.
const WITH_VALUE: &str = "BbcDEeFIiJLlmOoPpQRSWw";

#[derive(Debug, PartialEq)]
struct Invocation<'a> {
    host: &'a str,
    line: String,
    reads_input: bool,
}

/// Runs a command in one of the gang's replicas, and returns its exit code.
pub async fn remote_shell(words: &[&str]) -> Result<u8> {
    let Invocation { host, line, reads_input } =
        parse(words).context("usage: ssh [OPTIONS] HOST COMMAND...")?;
    let mut signals = catch_signals(PASSED_ON)?;
    let agent = call(&own_root(), &Call::Shell { host: host.into(), line }).await?;
    let (reader, writer) = agent.into_split();
    let (mut reader, writer, taken) = (frames(reader), Mutex::new(writer), Notify::new());
    // If the other end has gone, the reader finds out why.
    let send = async |piece: Piece| send(&mut *writer.lock().await, &piece).await.ok();

    let pass_signals = async {
        while let Some(signal) = signals.next().await {
            send(Piece::Signal(signal.as_raw())).await;
        }
    };
    // One piece at a time, so that a signal never waits behind input that nobody reads.
    let pass_input = async {
        let (mut stdin, mut buffer) = (tokio::io::stdin(), vec![0; CHUNK]);
        while reads_input && let Ok(length @ 1..) = stdin.read(&mut buffer).await {
            send(Piece::Input(buffer[..length].to_vec())).await;
            taken.notified().await;
        }
        send(Piece::Input(Vec::new())).await;
    };
    let listen = async {
        let (mut stdout, mut stderr) = (tokio::io::stdout(), tokio::io::stderr());
        loop {
            match receive(&mut reader).await.with_context(|| format!("lost the connection to {host}"))? {
                Piece::Output(bytes) => show(&mut stdout, &bytes).await?,
                Piece::Error(bytes) => show(&mut stderr, &bytes).await?,
                Piece::Taken => taken.notify_one(),
                Piece::Exit(code) => return Ok(code),
                Piece::Input(_) | Piece::Signal(_) => bail!("{host} made no sense"),
            }
        }
    };
    tokio::select! {
        result = listen => result,
        _ = futures::future::join(pass_signals, pass_input) => bail!("cannot catch signals any more"),
    }
}

async fn show(stream: &mut (impl AsyncWrite + Unpin), bytes: &[u8]) -> io::Result<()> {
    stream.write_all(bytes).await?;
    stream.flush().await
}

/// As with ssh, options may follow the host, and the command's words are joined for a shell to split again.
fn parse<'a>(mut words: &[&'a str]) -> Option<Invocation<'a>> {
    let (mut host, mut reads_input, mut options_ended) = (None, true, false);
    while let [word, rest @ ..] = words {
        words = match word.strip_prefix('-') {
            Some("-") if !options_ended => {
                options_ended = true;
                rest
            }
            Some(letters) if !options_ended => {
                let valued = letters.find(|letter| WITH_VALUE.contains(letter));
                reads_input &= !letters[..valued.unwrap_or(letters.len())].contains('n');
                if valued.is_some_and(|at| at + 1 == letters.len()) { rest.get(1..)? } else { rest }
            }
            _ if host.is_none() => {
                host = word.rsplit('@').next();
                rest
            }
            _ => break,
        };
    }
    let line = if words.is_empty() { "exec /bin/sh".into() } else { words.join(" ") };
    Some(Invocation { host: host?, line, reads_input })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_the_command_lines_that_tools_give_to_ssh() {
        for (words, line, reads_input) in [
            ("h orted -mca ess \"env\"", "orted -mca ess \"env\"", true),
            ("-q -x h proxy -n 1", "proxy -n 1", true),
            ("-o A=no -oUser=n -p22 me@h -p 22 true", "true", true),
            ("-2 -anl me h -- -x", "-x", false),
            ("h", "exec /bin/sh", true),
        ] {
            let words: Vec<_> = words.split(' ').collect();
            assert_eq!(parse(&words), Some(Invocation { host: "h", line: line.into(), reads_input }));
        }
        assert_eq!(parse(&["-V"]), None);
        assert_eq!(parse(&["h", "-p"]), None);
    }
}
