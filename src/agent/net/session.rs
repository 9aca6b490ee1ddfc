//! One end of the session between a member and its leader. Each message arrives once and in order, however many
//! connections that takes.

use std::cell::Cell;
use std::collections::VecDeque;
use std::time::Duration;

use bytes::Bytes;
use serde::de::DeserializeOwned;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::time::timeout;

use super::frame::{self, Connection};

/// A peer keeps its messages until a receipt says how many have arrived. One is sent after this many messages.
const RECEIPT_INTERVAL: u64 = 32;

pub struct Session {
    unsent: UnboundedReceiver<Bytes>,
    /// The messages after the first `confirmed`, which the peer may not have.
    unconfirmed: VecDeque<Bytes>,
    confirmed: u64,
    /// How many messages have arrived. The peer resumes from there.
    pub received: u64,
    /// A connection that brings nothing for this long is given up. TCP would retry ever more rarely.
    silence: Duration,
}

impl Session {
    pub fn new(silence: Duration) -> (UnboundedSender<Bytes>, Self) {
        let (sender, unsent) = unbounded_channel();
        (sender, Self { unsent, unconfirmed: VecDeque::new(), confirmed: 0, received: 0, silence })
    }

    /// Exchanges messages over one connection, with a peer that has `peer_received` of them. It is safe to cancel.
    /// It ends when the peer hangs up, is silent or makes no sense, or when all that a dropped sender sent is written.
    pub async fn converse<T: DeserializeOwned>(
        &mut self,
        Connection { mut reader, mut writer }: Connection,
        peer_received: u64,
        mut deliver: impl FnMut(T),
    ) {
        let Self { unsent, unconfirmed, confirmed, received, silence } = self;
        let (received, receipt) = (Cell::from_mut(received), Cell::new(peer_received));
        let listen = async {
            while let Ok(Ok(body)) = timeout(*silence, frame::read(&mut reader)).await {
                // A receipt is a bare number, which no message is.
                if let Ok(count) = serde_json::from_slice(&body) {
                    receipt.set(count);
                    continue;
                }
                let Ok(message) = serde_json::from_slice(&body) else { return };
                received.update(|count| count + 1);
                deliver(message);
            }
        };
        let speak = async {
            let (mut written, mut receipted) = (peer_received, received.get());
            loop {
                while *confirmed < receipt.get().min(written) && unconfirmed.pop_front().is_some() {
                    *confirmed += 1;
                }
                let next = written.checked_sub(*confirmed).and_then(|at| unconfirmed.get(at as usize));
                let frame = match next {
                    Some(frame) if received.get() < receipted + RECEIPT_INTERVAL => {
                        written += 1;
                        frame.clone()
                    }
                    None if let Ok(more) = timeout(*silence / 3, unsent.recv()).await => {
                        let Some(frame) = more else { return };
                        unconfirmed.push_back(frame);
                        continue;
                    }
                    // It also shows that an idle connection is alive.
                    _ => {
                        receipted = received.get();
                        frame::encode(&receipted)
                    }
                };
                // After a failed write, the peer's last messages may still be there to read.
                frame::write(&mut writer, &frame).await.ok();
            }
        };
        tokio::select! {
            () = listen => {}
            () = speak => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};

    use super::*;
    use crate::agent::net::frame::{encode, frames};

    const SILENCE: Duration = Duration::from_secs(6);

    fn connect() -> (Connection, DuplexStream) {
        let (near, far) = duplex(1024);
        (Connection::new(Box::new(near)), far)
    }

    #[tokio::test(start_paused = true)]
    async fn a_silent_peer_gets_receipts_and_is_then_given_up() {
        let ((near, far), (_sender, mut session)) = (connect(), Session::new(SILENCE));
        let began = tokio::time::Instant::now();
        session.converse(near, 0, |_: String| panic!("nothing was said")).await;
        assert_eq!(began.elapsed(), SILENCE);
        assert_eq!(frame::receive::<u64>(&mut frames(far)).await.unwrap(), 0);
    }

    #[tokio::test(start_paused = true)]
    async fn nonsense_ends_the_conversation_and_receipts_do_not() {
        for nonsense in [&b"\0\0\0\x01{"[..], &[0xff; 4]].map(Bytes::from_static) {
            let ((near, mut far), (_sender, mut session)) = (connect(), Session::new(SILENCE));
            far.write_all(&[encode(&99), encode(&"one"), nonsense, encode(&"two")].concat()).await.unwrap();
            let mut heard = Vec::<String>::new();
            let began = tokio::time::Instant::now();
            session.converse(near, 0, |word| heard.push(word)).await;
            assert!(began.elapsed().is_zero(), "it waited for the silence");
            assert_eq!(heard, ["one"]);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn each_message_arrives_once_and_in_order_though_connections_break_at_any_byte() {
        let words = Vec::from_iter((0..500).map(|number| format!("word {number}")));
        let mut rng = fastrand::Rng::with_seed(1);
        let [(to_second, mut first), (to_first, mut second)] = [(); 2].map(|()| Session::new(SILENCE));
        for word in &words {
            to_second.send(encode(word)).and(to_first.send(encode(word))).unwrap();
        }
        let (mut first_heard, mut second_heard) = (Vec::<String>::new(), Vec::<String>::new());
        for _ in 0..100 {
            let ((one, one_end), (other, other_end)) = (connect(), connect());
            let [(from_one, mut to_one), (from_other, mut to_other)] =
                [one_end, other_end].map(tokio::io::split);
            let [mut from_one, mut from_other] = [from_one, from_other].map(|from| from.take(rng.u64(..400)));
            let (first_received, second_received) = (first.received, second.received);
            tokio::join!(
                first.converse(one, second_received, |word| first_heard.push(word)),
                second.converse(other, first_received, |word| second_heard.push(word)),
                async move { tokio::io::copy(&mut from_one, &mut to_other).await.ok() },
                async move { tokio::io::copy(&mut from_other, &mut to_one).await.ok() },
            );
        }
        assert_eq!((&first_heard, &second_heard), (&words, &words));
        assert!(first.unconfirmed.is_empty() && second.unconfirmed.is_empty());
    }
}
