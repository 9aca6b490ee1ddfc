//! This replica's end of the gang's network: its ports, its session with the leader, and in replica 0 the leader.

use std::rc::Rc;

use anyhow::Result;
use bytes::Bytes;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::task::spawn_local;

use super::dial::Dialer;
use super::follow::follow;
use super::lead::lead;
use super::{Hub, status};
use crate::agent::net::{self, Connection, Hello, Join, Tls};

/// Opens the ports, and sets about reaching the leader. The result brings the sender of each session that begins.
pub fn open(hub: &Rc<Hub>) -> Result<UnboundedReceiver<UnboundedSender<Bytes>>> {
    let settings = &hub.settings;
    let has_peers = hub.rendezvous().replicas > 1 || settings.has_remote_shell();
    let tls = has_peers.then(|| settings.tls()).transpose()?;
    status::open(hub.clone())?;

    let (joins, join_requests) = unbounded_channel();
    if let Some(tls) = &tls
        && (settings.replica == 0 || settings.has_remote_shell())
    {
        accept_peers(hub.clone(), tls.clone(), joins.clone())?;
    }
    let (new_sessions, sessions) = unbounded_channel();
    if let (Some(tls), 1..) = (tls, settings.replica) {
        let dialer = Dialer { hub: hub.clone(), tls };
        let dial = async move |join, present| dialer.join(join, present).await;
        spawn_local(follow(hub.clone(), dial, new_sessions));
    } else {
        spawn_local(lead(hub.clone(), join_requests));
        let join_in_process = async move |join, _| {
            let (near, far) = tokio::io::duplex(64 << 10);
            joins.send((join, Connection::new(Box::new(far)))).ok();
            Connection::new(Box::new(near))
        };
        spawn_local(follow(hub.clone(), join_in_process, new_sessions));
    }
    Ok(sessions)
}

/// Opens the port by which members join replica 0's leader, and by which a driver reaches the remote shell.
fn accept_peers(hub: Rc<Hub>, tls: Tls, joins: UnboundedSender<(Join, Connection)>) -> Result<()> {
    let (is_leader, has_shell) = (hub.settings.replica == 0, hub.settings.has_remote_shell());
    let expected = if is_leader { hub.rendezvous().replicas as usize } else { 0 };
    let listener = net::bind(hub.settings.own_address(), hub.rendezvous().port)?;
    spawn_local(net::serve(listener, expected, async move |stream| {
        let mut connection = Connection::new(tls.accept(stream).await.ok()?);
        match net::receive(&mut connection.reader).await.ok()? {
            // Replica 0 joins from within the leader's own process.
            Hello::Join(join) if is_leader && join.replica > 0 => joins.send((join, connection)).ok(),
            Hello::Shell(request) if has_shell => hub.executor.shells.send((request, connection)).ok(),
            Hello::Imports => {
                let lists =
                    hub.executor.imports.clone().wait_for(|lists| !lists.is_empty()).await.ok()?.clone();
                net::send(&mut connection.writer, &lists).await.ok()
            }
            _ => None,
        }
    }));
    Ok(())
}
