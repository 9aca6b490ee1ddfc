//! Keeps this replica's member in a session with the leader: the same one, or the one that replaces it.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::mpsc::UnboundedSender;
use tokio::time::{sleep, timeout};

use crate::agent::context::Inputs;
use crate::agent::coordination::{Input, VERSION, heartbeat_period};
use crate::agent::net::{self, Connection, Join, Session, Welcome};
use crate::agent::pod::Settings;
use crate::protocol::MemberId;

/// How long to wait after a leader has turned this member away.
const RETRY: Duration = Duration::from_millis(100);

/// How long a connection may bring nothing before it is made again.
pub fn connection_silence(replicas: u32) -> Duration {
    4 * heartbeat_period(replicas)
}

/// Each session's sender goes to `sessions`, and then the member gets its [`Input::Joined`].
pub async fn follow(
    settings: Arc<Settings>,
    inputs: Inputs,
    connect: impl AsyncFn(Join) -> Connection,
    sessions: UnboundedSender<UnboundedSender<Bytes>>,
) {
    let orders = &settings.orders;
    let input = |input| drop(inputs.send(input));
    let silence = connection_silence(orders.rendezvous.replicas);
    let mut join = Join {
        replica: settings.replica,
        version: VERSION,
        incarnation: orders.replacements.member(settings.replica).incarnation,
        process: fastrand::u64(..),
        least_leader: orders.replacements.member(0).incarnation,
        resume: None,
    };
    let (_, mut session) = Session::new(silence);
    loop {
        let mut connection = connect(join).await;
        // A leader that is greeting a crowd may be slow to answer.
        let Ok(Ok(welcome)) = timeout(2 * silence, net::receive::<Welcome>(&mut connection.reader)).await
        else {
            sleep(RETRY).await;
            continue;
        };
        if join.received_from(welcome.process).is_some() {
            input(Input::Connected(true));
        } else {
            let (sender, fresh) = Session::new(silence);
            session = fresh;
            sessions.send(sender).ok();
            input(Input::Joined(MemberId { replica: 0, incarnation: welcome.incarnation }));
            join.least_leader = welcome.incarnation.saturating_add(1);
        }
        session.converse(connection, welcome.received, |told| input(Input::Told(told))).await;
        join.resume = Some((welcome.process, session.received));
        input(Input::Connected(false));
    }
}
