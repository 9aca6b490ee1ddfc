//! Unix sockets in the agent's own folder, for the other processes of its replica.

use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::{fs, io};

use tokio::net::{UnixListener, UnixStream};

pub fn listen(folder: &Path, name: &str) -> io::Result<UnixListener> {
    fs::create_dir_all(folder)?;
    fs::remove_file(folder.join(name)).ok();
    UnixListener::bind(short_path(&fs::File::open(folder)?, name))
}

pub fn connect(folder: &Path, name: &str) -> io::Result<UnixStream> {
    // A blocking connect waits when the agent's backlog is full, where tokio's would fail.
    let stream = std::os::unix::net::UnixStream::connect(short_path(&fs::File::open(folder)?, name))?;
    stream.set_nonblocking(true)?;
    UnixStream::from_std(stream)
}

/// A socket's path must be short, and the folder's may not be.
fn short_path(folder: &fs::File, name: &str) -> PathBuf {
    crate::process::path("self", &format!("fd/{}/{name}", folder.as_raw_fd()))
}
