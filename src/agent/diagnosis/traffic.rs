//! Asks the kernel how much some TCP sockets have carried, as `ss` does. See sock_diag(7).

use std::collections::BTreeSet;

use netlink_packet_core::{NLM_F_DUMP, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
use netlink_packet_sock_diag::inet::nlas::Nla;
use netlink_packet_sock_diag::inet::{ExtensionFlags, InetRequest, InetResponse, SocketId, StateFlags};
use netlink_packet_sock_diag::{AF_INET, AF_INET6, IPPROTO_TCP, SockDiagMessage};
use rustix::net::{AddressFamily, SocketFlags, SocketType, netlink, socket_with};

/// Where `tcpi_bytes_acked` and `tcpi_bytes_received` are in a `tcp_info`, whose length differs between kernels.
const COUNTERS: [usize; 2] = [120, 128];

/// The bytes that the sockets with these inodes have sent and received, if the kernel tells.
pub fn tcp_bytes(inodes: &BTreeSet<u32>) -> Option<u64> {
    let protocol = Some(netlink::SOCK_DIAG);
    let kernel =
        socket_with(AddressFamily::NETLINK, SocketType::DGRAM, SocketFlags::CLOEXEC, protocol).ok()?;
    let (mut total, mut buffer) = (0u64, vec![0; 32 << 10]);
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
                    if inodes.contains(&socket.header.inode) {
                        total = total.wrapping_add(carried(&socket).unwrap_or(0));
                    }
                }
                NetlinkPayload::Done(end) if end.code == 0 => break,
                _ => return None,
            }
        }
    }
    Some(total)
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

fn carried(socket: &InetResponse) -> Option<u64> {
    let info =
        socket.nlas.iter().find_map(|nla| if let Nla::TcpInfo(info) = nla { Some(info) } else { None })?;
    COUNTERS.into_iter().map(|at| Some(u64::from_ne_bytes(*info.get(at..)?.first_chunk()?))).sum()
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
