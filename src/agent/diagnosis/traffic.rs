//! Asks the kernel about TCP connections, as `ss` does. See sock_diag(7).

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use netlink_packet_core::{NLM_F_DUMP, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
use netlink_packet_sock_diag::inet::nlas::Nla;
use netlink_packet_sock_diag::inet::{ExtensionFlags, InetRequest, InetResponse, SocketId, StateFlags};
use netlink_packet_sock_diag::{
    AF_INET, AF_INET6, IPPROTO_TCP, SockDiagMessage, TCP_ESTABLISHED, TCP_FIN_WAIT1, TCP_FIN_WAIT2,
    TCP_SYN_SENT,
};
use rustix::net::{AddressFamily, SocketFlags, SocketType, netlink, socket_with};
use rustix::process::{Pid, getpid, getppid};

use crate::agent::processes::open_files;
use crate::process;

/// Where these fields are in a `tcp_info`, whose length differs between kernels.
const LAST_DATA_SENT: usize = 44;
const LAST_DATA_RECEIVED: usize = 52;
const BYTES_ACKED: usize = 120;
const BYTES_RECEIVED: usize = 128;

pub struct Connection {
    pub inode: u32,
    local: SocketAddr,
    remote: SocketAddr,
    /// Whether data can still come on it.
    is_open: bool,
    /// What it has sent and received.
    pub bytes: u64,
    /// Whether nothing has come since it last sent.
    pub awaits_answer: bool,
}

/// What tells a job's own connections from those to the outside.
pub struct Surroundings {
    /// Absent outside a pod, where the replicas share a machine.
    pub own_address: Option<IpAddr>,
    /// The addresses of the other replicas.
    pub peers: BTreeSet<IpAddr>,
}

impl Surroundings {
    /// Whether a process of the ranks has a connection to another replica.
    pub fn has_contact(&self) -> Option<bool> {
        let own = sockets(process::descendants().iter().map(|it| it.pid));
        Some(connections()?.iter().any(|it| own.contains(&it.inode) && self.peers.contains(&it.remote.ip())))
    }

    /// The open connections whose other end is no process of the job, by their inodes.
    pub fn outside(&self, all: Vec<Connection>) -> BTreeMap<u32, Connection> {
        let top = if self.own_address.is_some() { Some(getpid()) } else { getppid() };
        let below = top.into_iter().flat_map(process::descendants_of).map(|it| it.pid);
        let jobs_own = sockets(below.chain([getpid()]));
        let ends = BTreeSet::from_iter(
            all.iter().filter(|it| jobs_own.contains(&it.inode)).map(|it| (it.local, it.remote)),
        );
        // A pod's further networks are there for its collectives.
        let is_on_other_network =
            |ip: IpAddr| !ip.is_loopback() && self.own_address.is_some_and(|own| own != ip);
        let is_inside = |it: &Connection| {
            self.peers.contains(&it.remote.ip())
                || ends.contains(&(it.remote, it.local))
                || is_on_other_network(it.local.ip())
        };
        all.into_iter().filter(|it| it.is_open && !is_inside(it)).map(|it| (it.inode, it)).collect()
    }
}

fn sockets(processes: impl Iterator<Item = Pid>) -> BTreeSet<u32> {
    processes.flat_map(open_files::sockets).collect()
}

/// The bytes that the sockets with these inodes have sent and received, if the kernel tells.
pub fn tcp_bytes(inodes: &BTreeSet<u32>) -> Option<u64> {
    let named = connections()?.into_iter().filter(|connection| inodes.contains(&connection.inode));
    Some(named.fold(0, |sum, connection| sum.wrapping_add(connection.bytes)))
}

/// Those of the whole network namespace, if the kernel tells.
pub fn connections() -> Option<Vec<Connection>> {
    let protocol = Some(netlink::SOCK_DIAG);
    let kernel =
        socket_with(AddressFamily::NETLINK, SocketType::DGRAM, SocketFlags::CLOEXEC, protocol).ok()?;
    let (mut found, mut buffer) = (Vec::new(), vec![0; 32 << 10]);
    for family in [AF_INET, AF_INET6] {
        rustix::io::write(&kernel, &request(family)).ok()?;
        let mut unread = 0..0;
        loop {
            if unread.is_empty() {
                unread = 0..rustix::io::read(&kernel, &mut buffer[..]).ok()?;
            }
            let message = NetlinkMessage::<SockDiagMessage>::deserialize(&buffer[unread.clone()]).ok()?;
            unread.start += message.header.length as usize;
            match message.payload {
                NetlinkPayload::InnerMessage(SockDiagMessage::InetResponse(socket)) => {
                    found.extend(connection(&socket));
                }
                NetlinkPayload::Done(end) if end.code == 0 => break,
                _ => return None,
            }
        }
    }
    Some(found)
}

/// Asks for the `tcp_info` of every TCP socket of a family, in any state.
fn request(family: u8) -> Vec<u8> {
    let (extensions, states, socket_id) = (ExtensionFlags::INFO, StateFlags::all(), SocketId::new_v4());
    let request = InetRequest { family, protocol: IPPROTO_TCP, extensions, states, socket_id };
    let mut message = NetlinkMessage::from(SockDiagMessage::InetRequest(request));
    message.header.flags = NLM_F_REQUEST | NLM_F_DUMP;
    message.finalize();
    let mut bytes = vec![0; message.buffer_len()];
    message.serialize(&mut bytes);
    bytes
}

fn connection(socket: &InetResponse) -> Option<Connection> {
    let info =
        socket.nlas.iter().find_map(|nla| if let Nla::TcpInfo(info) = nla { Some(info) } else { None })?;
    let milliseconds_since = |at: usize| Some(u32::from_ne_bytes(*info.get(at..)?.first_chunk()?));
    let count = |at: usize| Some(u64::from_ne_bytes(*info.get(at..)?.first_chunk()?));
    let (header, id, received) = (&socket.header, &socket.header.socket_id, count(BYTES_RECEIVED)?);
    Some(Connection {
        inode: header.inode,
        local: (id.source_address.to_canonical(), id.source_port).into(),
        remote: (id.destination_address.to_canonical(), id.destination_port).into(),
        is_open: [TCP_ESTABLISHED, TCP_SYN_SENT, TCP_FIN_WAIT1, TCP_FIN_WAIT2].contains(&header.state),
        bytes: count(BYTES_ACKED)?.wrapping_add(received),
        awaits_answer: received == 0
            || milliseconds_since(LAST_DATA_SENT)? < milliseconds_since(LAST_DATA_RECEIVED)?,
    })
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn only_the_named_sockets_count() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut sender = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let mut receiver = listener.accept().unwrap().0;
        sender.write_all(&[0; 5000]).unwrap();
        receiver.read_exact(&mut [0; 5000]).unwrap();
        let inode = rustix::fs::fstat(&receiver).unwrap().st_ino as u32;
        assert_eq!(tcp_bytes(&[inode].into()).unwrap(), 5000);
    }
}
