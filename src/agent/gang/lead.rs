//! Connects the [`Leader`] to its members.

use std::collections::BTreeMap;
use std::rc::Rc;

use bytes::Bytes;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::task::spawn_local;
use tokio::time::{MissedTickBehavior, interval};

use super::Hub;
use super::follow::connection_silence;
use crate::agent::clock::{now, until};
use crate::agent::concerns::Watcher;
use crate::agent::coordination::{Event, Leader, ToLeader, ToMember, VERSION, failure};
use crate::agent::diagnosis::Callers;
use crate::agent::net::{Connection, Join, Session, Welcome, encode, send};
use crate::protocol::{Cause, MemberId, Report, Symptom};

/// How many groups of equal stacks the log gets after a hang.
const LOGGED_GROUPS: usize = 8;

/// The channels to the task that [serves](serve) one member.
struct Served {
    process: u64,
    outbox: UnboundedSender<Bytes>,
    connections: UnboundedSender<(Join, Connection)>,
}

/// Leads until it has said `Bye` to every member.
pub async fn lead(hub: Rc<Hub>, mut joins: UnboundedReceiver<(Join, Connection)>) {
    let Hub { settings, log, reporter, polled, .. } = &*hub;
    let orders = &settings.orders;
    let own = Welcome {
        incarnation: orders.replacements.member(0).incarnation,
        process: fastrand::u64(..),
        received: 0,
    };
    let mut leader = Leader::new(orders);
    let mut watcher = Watcher::new(orders, reporter.sample.borrow().clone());
    let mut looks = interval(Watcher::PERIOD);
    looks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut callers = Callers::listen(settings);
    let mut sessions = BTreeMap::<MemberId, Served>::new();
    let (events, mut inbox) = unbounded_channel();
    while !leader.is_done() {
        let event = tokio::select! {
            biased;
            Some((join, connection)) = joins.recv() => {
                let member = MemberId { replica: join.replica, incarnation: join.incarnation };
                // A member that has joined a later leader has given this one up for good.
                if join.received_from(own.process).is_none() && own.incarnation < join.least_leader {
                    continue;
                }
                if let Some(served) = sessions.get(&member).filter(|served| served.process == join.process) {
                    served.connections.send((join, connection)).ok();
                    continue;
                }
                if !leader.admits(member) {
                    continue;
                }
                if join.version == VERSION {
                    let (outbox, session) = Session::new(connection_silence(orders.rendezvous.replicas));
                    let (connections, incoming) = unbounded_channel();
                    connections.send((join, connection)).ok();
                    sessions.insert(member, Served { process: join.process, outbox, connections });
                    spawn_local(serve(member, own, session, incoming, events.clone()));
                    Event::Joined(member)
                } else {
                    refuse(join, connection)
                }
            }
            Some(event) = inbox.recv() => event,
            () = polled.notified() => Event::Polled,
            true = callers.accept() => Event::Asked,
            () = until(leader.deadline()) => Event::Tick,
            _ = looks.tick() => Event::Tick,
        };
        let policy = settings.policy();
        let changes_sample = matches!(
            event,
            Event::Tick
                | Event::Said(
                    _,
                    ToLeader::Trained(_) | ToLeader::Finished { .. } | ToLeader::RankZeroSucceeded
                )
        );
        let events = watcher.hear(event, now(), &policy);
        let messages =
            Vec::from_iter(events.into_iter().flat_map(|event| leader.step(event, now(), policy.clone())));
        watcher.follow(leader.running_start(), now());
        if changes_sample {
            let latest = watcher.sample();
            reporter.sample.send_if_modified(|known| std::mem::replace(known, latest.clone()) != latest);
        }
        for (members, message) in messages {
            let mut frames = vec![encode(&message)];
            // Any one pod's exit can be the verdict, so each must have the final values.
            if matches!(message, ToMember::End(_)) {
                frames.insert(0, encode(&ToMember::Sample(watcher.sample().into())));
            }
            // Replica 0 comes last, so that its own work does not hold the others' messages back.
            for member in members.iter().rev() {
                let Some(served) = sessions.get(member) else { continue };
                frames.iter().for_each(|frame| drop(served.outbox.send(frame.clone())));
                if matches!(message, ToMember::Bye { .. }) {
                    sessions.remove(member);
                }
            }
        }
        if let Some((symptom, stacks)) = leader.take_stacks() {
            callers.answer(&stacks);
            if matches!(symptom, Some(Symptom::Hang | Symptom::Timeout(_))) {
                for group in stacks.groups.iter().take(LOGGED_GROUPS) {
                    log.say(format_args!("{}: {}", group.members(), group.stack.location()));
                }
            }
        }
    }
}

/// Carries a member's session over each connection that it makes, until its [`Served`] is dropped.
async fn serve(
    member: MemberId,
    own: Welcome,
    mut session: Session,
    mut incoming: UnboundedReceiver<(Join, Connection)>,
    events: UnboundedSender<Event>,
) {
    let mut next = incoming.recv().await;
    while let Some((join, mut connection)) = next {
        let peer_received = join.received_from(own.process).unwrap_or(0);
        send(&mut connection.writer, &Welcome { received: session.received, ..own }).await.ok();
        let hear = |said| {
            events.send(Event::Said(member, said)).ok();
        };
        next = tokio::select! {
            // A member that dials again has given up the connection before.
            Some(newer) = incoming.recv() => Some(newer),
            () = session.converse(connection, peer_received, hear) => incoming.recv().await,
        };
    }
}

/// Tells an agent of another version that the attempt is over.
fn refuse(join: Join, mut connection: Connection) -> Event {
    let why = format!(
        "its agent speaks protocol version {} and replica 0's speaks {VERSION}, since muster was upgraded while the pods were being made",
        join.version
    );
    let failure = failure(Cause::Setup, join.replica, why);
    let end = ToMember::End(Box::new(Report::default().failed(failure.clone())));
    spawn_local(async move { send(&mut connection.writer, &end).await });
    Event::Refused(failure)
}
