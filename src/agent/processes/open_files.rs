//! The files, devices and sockets that a process has open.

use std::cell::LazyCell;
use std::collections::BTreeMap;
use std::fs;
use std::io::{self, BufRead, BufReader};
use std::path::PathBuf;

use rustix::process::Pid;

use crate::process;

/// Each file's path, after its descriptor.
pub fn all(pid: Pid) -> impl Iterator<Item = (String, PathBuf)> {
    let links = fs::read_dir(process::path(pid, "fd")).into_iter().flatten().flatten();
    links.filter_map(|link| Some((link.file_name().into_string().ok()?, fs::read_link(link.path()).ok()?)))
}

/// The first whose path starts with one of these prefixes.
pub fn device(pid: Pid, prefixes: &[String]) -> Option<PathBuf> {
    let is_device = |file: &PathBuf| prefixes.iter().any(|prefix| file.to_string_lossy().starts_with(prefix));
    all(pid).map(|(_, file)| file).find(is_device)
}

/// The inodes of its sockets.
pub fn sockets(pid: Pid) -> impl Iterator<Item = u32> {
    all(pid).filter_map(|(_, file)| file.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok())
}

/// The inodes of the TCP sockets on which it listens.
pub fn listeners(pid: Pid) -> Vec<u32> {
    let listening = LazyCell::new(|| listening_ports(pid));
    sockets(pid).filter(|socket| listening.contains_key(socket)).collect()
}

/// The port of each TCP socket that listens in a process's network namespace, by the socket's inode.
pub fn listening_ports(pid: Pid) -> BTreeMap<u32, u16> {
    // Listeners come first, in the state 0A. The rest of a table can be long.
    let listener = |row: io::Result<String>| match row.ok()?.split_whitespace().collect::<Vec<_>>()[..] {
        [_, address, _, "0A", _, _, _, _, _, inode, ..] => {
            Some((inode.parse().ok()?, u16::from_str_radix(address.rsplit(':').next()?, 16).ok()?))
        }
        _ => None,
    };
    let tables =
        ["net/tcp", "net/tcp6"].into_iter().flat_map(|table| fs::File::open(process::path(pid, table)));
    tables.flat_map(|table| BufReader::new(table).lines().skip(1).map_while(listener)).collect()
}
