//! Keeps this replica's member in a session with the leader: the same one, or the one that replaces it.

use std::net::IpAddr;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::mpsc::UnboundedSender;
use tokio::time::{sleep, timeout};

use super::Hub;
use crate::agent::coordination::{Input, ToMember, VERSION, heartbeat_period};
use crate::agent::net::{self, Connection, Join, Session, Welcome};
use crate::protocol::MemberId;

/// How long to wait after a leader has turned this member away.
const RETRY: Duration = Duration::from_millis(100);

/// How long a connection may bring nothing before it is made again.
pub fn connection_silence(replicas: u32) -> Duration {
    4 * heartbeat_period(replicas)
}

/// Each session's sender goes to `sessions`, and then the member gets its [`Input::Joined`].
/// `connect` is given the present leader's address, once the gang has met.
pub async fn follow(
    hub: Rc<Hub>,
    connect: impl AsyncFn(Join, Option<IpAddr>) -> Connection,
    sessions: UnboundedSender<UnboundedSender<Bytes>>,
) {
    let (orders, replica) = (&hub.settings.orders, hub.settings.replica);
    let input = |input| drop(hub.inputs.send(input));
    let silence = connection_silence(orders.rendezvous.replicas);
    let mut join = Join {
        replica,
        version: VERSION,
        incarnation: orders.replacements.member(replica).incarnation,
        process: fastrand::u64(..),
        least_leader: orders.replacements.member(0).incarnation,
        resume: None,
    };
    let (_, mut session) = Session::new(silence);
    let mut leader_address = None;
    loop {
        let mut connection = connect(join, leader_address).await;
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
        let hear = |told| {
            match &told {
                // A new leader introduces the whole gang.
                ToMember::Met(peers) => leader_address = peers.first().and_then(|it| it.address.parse().ok()),
                // Replica 0 has the leader's own, which may be newer.
                ToMember::Sample(sample) if replica > 0 => {
                    hub.reporter.sample.send_replace(*sample.clone());
                }
                _ => {}
            }
            input(Input::Told(told));
        };
        session.converse(connection, welcome.received, hear).await;
        join.resume = Some((welcome.process, session.received));
        input(Input::Connected(false));
    }
}
