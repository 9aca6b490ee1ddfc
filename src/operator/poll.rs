//! Asks running leaders for their reports, so that status shows a restart in place.
//!
//! No verdict rests on an answer: if a NetworkPolicy blocks it, status is late but never wrong.

use std::net::SocketAddr;
use std::time::Duration;

use futures::StreamExt;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::{Context, lock};
use crate::lifecycle::Pod;
use crate::protocol::{GANG_HEADER, Report, STATUS_PATH, STATUS_PORT};

const INTERVAL: Duration = Duration::from_secs(2);
const PATIENCE: Duration = Duration::from_secs(2);
const CONCURRENT_POLLS: usize = 16;
const MAX_ANSWER: u64 = 64 << 10;

pub async fn leaders(context: &Context) {
    loop {
        let leaders = lock(&context.index).leaders();
        // With very many jobs, each is asked less often.
        let pause = INTERVAL.max(Duration::from_millis(5).saturating_mul(leaders.len() as u32));
        let polls = futures::stream::iter(leaders).for_each_concurrent(
            CONCURRENT_POLLS,
            |(job, leader)| async move {
                let report = tokio::time::timeout(PATIENCE, ask(&leader)).await.ok().flatten();
                if report.is_some_and(|report| lock(&context.index).hear(&job, &leader.uid, report)) {
                    context.trigger(job);
                }
            },
        );
        polls.await;
        tokio::time::sleep(pause).await;
    }
}

/// One request of HTTP/1.0, whose answer is simply all that comes before the close.
async fn ask(leader: &Pod) -> Option<Report> {
    let address = SocketAddr::new(leader.address?, STATUS_PORT);
    let mut stream = TcpStream::connect(address).await.ok()?;
    let request = format!(
        "GET {STATUS_PATH} HTTP/1.0\r\nHost: {address}\r\nAuthorization: Bearer {}\r\n\r\n",
        leader.job_uid
    );
    stream.write_all(request.as_bytes()).await.ok()?;
    let mut answer = String::new();
    stream.take(MAX_ANSWER).read_to_string(&mut answer).await.ok()?;
    let (head, body) = answer.split_once("\r\n\r\n")?;
    // Another job's pod may have taken the address since the index last heard of this one.
    let own = head.lines().any(|line| line.eq_ignore_ascii_case(&format!("{GANG_HEADER}: {}", gang(leader))));
    serde_json::from_str(body).ok().filter(|_| own)
}

/// A pod's name ends in its gang's id.
fn gang(pod: &Pod) -> &str {
    pod.name.rsplit('-').next().unwrap_or_default()
}
