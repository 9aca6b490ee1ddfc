//! One request to an agent's status port.

use std::net::SocketAddr;

use http::Method;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::lifecycle::Pod;
use crate::protocol::{GANG_HEADER, STATUS_PORT};

const MAX_ANSWER: u64 = 64 << 10;

/// Returns the answer's body. In HTTP/1.0 that is simply all that comes before the close.
pub async fn call(pod: &Pod, method: Method, path: &str) -> Option<String> {
    let address = SocketAddr::new(pod.address?, STATUS_PORT);
    let mut stream = TcpStream::connect(address).await.ok()?;
    let token = &pod.job_uid;
    let request =
        format!("{method} {path} HTTP/1.0\r\nHost: {address}\r\nAuthorization: Bearer {token}\r\n\r\n");
    stream.write_all(request.as_bytes()).await.ok()?;
    let mut answer = String::new();
    stream.take(MAX_ANSWER).read_to_string(&mut answer).await.ok()?;
    let (head, body) = answer.split_once("\r\n\r\n")?;
    // Another job's pod may have taken the address since the index last heard of this one.
    let own = format!("{GANG_HEADER}: {}", pod.gang());
    head.lines().any(|line| line.eq_ignore_ascii_case(&own)).then(|| body.into())
}
