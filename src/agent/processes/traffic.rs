//! Asks the kernel how much some TCP sockets have carried, as `ss` does. See sock_diag(7).

use std::collections::BTreeSet;
use std::io;

use rustix::net::{
    AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink, recv, send, socket_with,
};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const INET_DIAG_INFO: u16 = 2;
/// The sizes of `nlmsghdr`, `inet_diag_req_v2` and `inet_diag_msg`.
const HEADER: usize = 16;
const REQUEST: usize = 56;
const ANSWER: usize = 72;
/// Where `idiag_inode` is in an answer, and `tcpi_bytes_acked` and `tcpi_bytes_received` in a `tcp_info`.
const INODE: usize = 68;
const COUNTERS: [usize; 2] = [120, 128];

/// The bytes that the sockets with these inodes have sent and received.
pub fn tcp_bytes(inodes: &BTreeSet<u32>) -> io::Result<u64> {
    let kernel = socket_with(
        AddressFamily::NETLINK,
        SocketType::DGRAM,
        SocketFlags::CLOEXEC,
        Some(netlink::SOCK_DIAG),
    )?;
    let (mut total, mut buffer) = (0u64, vec![0; 32 << 10]);
    for family in [libc::AF_INET, libc::AF_INET6] {
        send(&kernel, &request(family as u8), SendFlags::empty())?;
        'dump: loop {
            let (length, _) = recv(&kernel, &mut buffer[..], RecvFlags::empty())?;
            for message in records(&buffer[..length], |it| Some(u32::from_ne_bytes(field(it, 0)?) as usize)) {
                match field(message, 4).map(u16::from_ne_bytes) {
                    Some(SOCK_DIAG_BY_FAMILY) => {
                        total = total.wrapping_add(carried(message, inodes).unwrap_or(0))
                    }
                    // The end of a dump has an error code, as a refusal does.
                    _ if field(message, HEADER) == Some([0; 4]) => break 'dump,
                    _ => return Err(io::ErrorKind::Unsupported.into()),
                }
            }
        }
    }
    Ok(total)
}

/// Asks for the `tcp_info` of every TCP socket of a family, in any state.
fn request(family: u8) -> Vec<u8> {
    let flags = (libc::NLM_F_REQUEST | libc::NLM_F_DUMP) as u16;
    let length = (HEADER + REQUEST) as u32;
    let header =
        [&length.to_ne_bytes()[..], &SOCK_DIAG_BY_FAMILY.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8]];
    let mut request = header.concat();
    request.extend([family, libc::IPPROTO_TCP as u8, 1 << (INET_DIAG_INFO - 1), 0]);
    request.extend(u32::MAX.to_ne_bytes());
    request.resize(HEADER + REQUEST, 0);
    request
}

fn carried(message: &[u8], inodes: &BTreeSet<u32>) -> Option<u64> {
    inodes.get(&u32::from_ne_bytes(field(message, HEADER + INODE)?))?;
    let mut attributes =
        records(message.get(HEADER + ANSWER..)?, |it| Some(u16::from_ne_bytes(field(it, 0)?).into()));
    let info = attributes.find(|it| field(it, 2) == Some(INET_DIAG_INFO.to_ne_bytes()))?.get(4..)?;
    COUNTERS.into_iter().map(|at| field(info, at).map(u64::from_ne_bytes)).sum()
}

/// Netlink's messages and attributes each begin with their length, and are padded to four bytes.
fn records(mut bytes: &[u8], length: fn(&[u8]) -> Option<usize>) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let record = bytes.get(..length(bytes)?.max(4))?;
        bytes = bytes.get(record.len().next_multiple_of(4)..).unwrap_or_default();
        Some(record)
    })
}

fn field<const SIZE: usize>(record: &[u8], at: usize) -> Option<[u8; SIZE]> {
    record.get(at..)?.first_chunk().copied()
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
