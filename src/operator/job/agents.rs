//! Calls to the agents' status port. If a NetworkPolicy blocks them, status is late and a start or a recovery may be
//! slower, but none is wrong.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::StreamExt;
use futures::future::join_all;
use http::{Method, header};
use http_body_util::{BodyExt, Empty, Limited};
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};

use super::Key;
use super::cache::Cache;
use super::index::is_listening;
use crate::lifecycle::{Pod, Trainer};
use crate::protocol::{
    ATTEMPT_HEADER, Answer, LEADER_PATH, Report, STATUS_PATH, STATUS_PORT, Sample, Series, WAIT_PATH,
};
use crate::stored::StoredJob;

const MAX_ANSWER: usize = 64 << 10;
/// For how long an introduction is retried, since a pod has its address a moment before its agent listens. If the
/// image takes longer, the container's start brings another introduction.
const INTRODUCTION_TIMEOUT: Duration = Duration::from_secs(2);
const POLL_INTERVAL: Duration = Duration::from_secs(2);
/// A poll that takes longer is given up, so that a silent leader delays neither its members' polls nor the next.
const POLL_TIMEOUT: Duration = Duration::from_secs(1);
/// Each new sample costs a write of the job's status, so one job's samples are this far apart.
const SAMPLE_INTERVAL: Duration = Duration::from_secs(15);
/// With many jobs, the interval is this much for each.
const SAMPLE_INTERVAL_PER_JOB: Duration = Duration::from_millis(50);
const CONCURRENT_POLLS: usize = 64;
/// How many members are asked about a leader that may be cut off.
const WITNESSES: usize = 3;
/// Agents wait for 2 minutes after they were last told to.
const WAIT_INTERVAL: Duration = Duration::from_secs(30);
const CONCURRENT_WAITS: usize = 8;
const RETRY_INTERVAL: Duration = Duration::from_millis(20);
const CONCURRENT_INTRODUCTIONS: usize = 64;

/// What one poll of a leader leaves for the next.
#[derive(Clone, Copy, Default)]
struct Polled {
    /// Whether it may be cut off.
    is_doubted: bool,
    /// When a new sample of its was last taken in.
    sampled: Option<Instant>,
    /// The most of `metrics.track.steps` that any of those had a value for.
    most_reached: usize,
}

/// Asks running leaders for their reports, which show a restart in place and the pods that have fallen silent, and
/// for their samples of the training.
pub async fn poll_leaders(cache: &Cache) {
    let mut polled = HashMap::<Box<str>, Polled>::new();
    loop {
        let leaders = cache.pods.lock().leaders();
        // With very many jobs, each is asked less often.
        let jobs = leaders.len() as u32;
        let next = Instant::now() + POLL_INTERVAL.max(Duration::from_millis(5).saturating_mul(jobs));
        let sample_interval = SAMPLE_INTERVAL.max(SAMPLE_INTERVAL_PER_JOB.saturating_mul(jobs));
        // A poll takes kilobytes, so each is made only when its turn comes.
        let polls = futures::stream::iter(leaders).map(move |(job, leader): (Key, Arc<Pod>)| {
            let before = polled.get(&leader.uid).copied().unwrap_or_default();
            poll_gang(cache, job, leader, before, sample_interval)
        });
        polled = polls.buffer_unordered(CONCURRENT_POLLS).collect().await;
        sleep_until(next).await;
    }
}

/// Asks a leader, and some members if it may be the one that is cut off. Returns the leader's UID too.
async fn poll_gang(
    cache: &Cache,
    job: Key,
    leader: Arc<Pod>,
    Polled { is_doubted, mut sampled, mut most_reached }: Polled,
    sample_interval: Duration,
) -> (Box<str>, Polled) {
    let members = if is_doubted { witnesses(cache, &job, &leader) } else { Vec::new() };
    let (own, mut answers) = tokio::join!(poll(leader.clone()), join_all(members.into_iter().map(poll)));
    let silent = own.as_ref().map(|(_, answer)| answer.report.silent.len());
    // The reports are taken in together, so that no decision rests on one side's alone.
    if !is_doubted && silent > Some(1) {
        answers = join_all(witnesses(cache, &job, &leader).into_iter().map(poll)).await;
    }
    // A gang may also be waiting for a replacement that cannot reach it.
    let is_waiting = own.as_ref().is_some_and(|(_, answer)| answer.report.pause.is_some());
    let mut pods = cache.pods.lock();
    let mut changed = pods.edit_unended(&job, &leader, |pod| pod.answers = own.is_some());
    for (member, Answer { report, .. }) in answers.into_iter().flatten() {
        // Any number of members may be asked in time, so only what they say of the leader is kept.
        let silent = report.silent.first().into_iter().copied().collect();
        let Report { resize_count, cannot_reach_leader, .. } = report;
        let report = Report { silent, resize_count, cannot_reach_leader, ..Report::default() };
        changed |= pods.edit_unended(&job, &member, |pod| pod.report = Some(report.into()));
    }
    if let Some((_, Answer { report, sample })) = own {
        changed |= pods.edit_unended(&job, &leader, |pod| pod.report = Some(report.bounded().into()));
        // A sweep waits for the values at `metrics.track.steps`. A pod has few, so they can come at once.
        let reached = |sample: &Sample| {
            sample.series.as_ref().map_or(0, |series| series.at_steps.len().min(Series::MAX_AT_STEPS))
        };
        let kinds = |sample: &Sample| Vec::from_iter(sample.concerns.iter().map(|finding| finding.kind));
        let has_news =
            |sample: &Sample| kinds(sample) != leader.sample.as_deref().map(kinds).unwrap_or_default();
        // A leader whose only news was a concern has no sample once that has passed.
        let sample = sample.or_else(|| Some(Sample::default()).filter(has_news));
        // A new concern comes sooner, but one that flaps must not cost a write at every poll.
        let interval = |sample: &Sample| if has_news(sample) { sample_interval / 3 } else { sample_interval };
        let is_due = |sample: &Sample| sampled.is_none_or(|time| time.elapsed() >= interval(sample));
        let sample = sample.filter(|sample| is_due(sample) || reached(sample) > most_reached);
        most_reached = most_reached.max(sample.as_ref().map_or(0, reached));
        if let Some(sample) = sample
            && pods.edit_unended(&job, &leader, |pod| pod.sample = Some(sample.bounded().into()))
        {
            sampled = Some(Instant::now());
            changed = true;
        }
    }
    if changed {
        cache.jobs.trigger(job);
    }
    (leader.uid.clone(), Polled { is_doubted: silent != Some(0) || is_waiting, sampled, most_reached })
}

/// A few of a leader's members, and of the replacements that are joining it, from other nodes than its own if there are any.
fn witnesses(cache: &Cache, job: &Key, leader: &Pod) -> Vec<Arc<Pod>> {
    let mut pods = cache.pods.lock().pods(job);
    pods.retain(|pod| pod.replica() > Some(0) && is_listening(pod));
    pods.retain(|pod| (&pod.attempt_id, pod.resize_count) == (&leader.attempt_id, leader.resize_count));
    pods.retain(|pod| (pod.trainer == Trainer::Running || pod.is_replacement()) && !pod.is_deleted());
    fastrand::shuffle(&mut pods);
    pods.sort_by_key(|pod| pod.node == leader.node);
    let (running, joining): (Vec<_>, Vec<_>) =
        pods.into_iter().partition(|pod| pod.trainer == Trainer::Running);
    running.into_iter().take(WITNESSES).chain(joining.into_iter().take(WITNESSES)).collect()
}

async fn poll(pod: Arc<Pod>) -> Option<(Arc<Pod>, Answer)> {
    let body = timeout(POLL_TIMEOUT, call(&pod, STATUS_PORT, Method::GET, STATUS_PATH)).await.ok()??;
    Some((pod, serde_json::from_slice(&body).ok()?))
}

/// Tells the pods that wait for a replacement to go on waiting. If they hear nothing, they give their devices up.
pub async fn keep_waiting(cache: &Cache) {
    let tell = async |pod: Arc<Pod>| {
        timeout(POLL_TIMEOUT, call(&pod, STATUS_PORT, Method::PUT, WAIT_PATH)).await.ok();
    };
    // Each job has slots of its own, so that one whose pods do not answer holds up no other.
    let tell_gang = async |job: Arc<StoredJob>| {
        let mut pods = cache.pods.lock().pods(&Key::from_obj(&job));
        pods.retain(|pod| is_listening(pod) && !pod.is_deleted());
        futures::stream::iter(pods).for_each_concurrent(CONCURRENT_WAITS, tell).await;
    };
    loop {
        let mut jobs = cache.jobs.store.state();
        jobs.retain(|job| job.is_replacing());
        let next = Instant::now() + WAIT_INTERVAL;
        let round = futures::stream::iter(jobs).for_each_concurrent(CONCURRENT_POLLS, tell_gang);
        timeout_at(next, round).await.ok();
        sleep_until(next).await;
    }
}

/// Tells waiting agents their leader's own address. They can also meet by the leader's Service, but that works
/// only after kube-proxy's next sync, which some clusters hold back for 10 s.
pub fn introduce(members: Vec<(Arc<Pod>, IpAddr)>) {
    /// Served in order of arrival, so that agents which do not listen yet hold up none that do.
    static SLOTS: Semaphore = Semaphore::const_new(CONCURRENT_INTRODUCTIONS);
    let tell = async |member: &Pod, path: &str| {
        let _slot = SLOTS.acquire().await;
        // The box keeps a task small while it waits for a slot.
        Box::pin(call(member, STATUS_PORT, Method::PUT, path)).await
    };
    for (member, leader) in members {
        // The wait for a slot counts too, so that agents which cannot be reached build up no backlog.
        tokio::spawn(timeout(INTRODUCTION_TIMEOUT, async move {
            while tell(&member, &format!("{LEADER_PATH}{leader}")).await.is_none() {
                sleep(RETRY_INTERVAL).await;
            }
        }));
    }
}

/// The body of a successful answer from this pod's agent.
async fn call(pod: &Pod, port: u16, method: Method, path: &str) -> Option<Bytes> {
    let address = SocketAddr::new(pod.address?, port);
    let request = http::Request::builder().method(method).uri(path).header(header::HOST, address.to_string());
    let request = request.header(header::AUTHORIZATION, format!("Bearer {}", pod.job_uid));
    let request = request.body(Empty::<Bytes>::new()).ok()?;
    let stream = TokioIo::new(TcpStream::connect(address).await.ok()?);
    let (mut sender, connection) =
        http1::Builder::new().max_buf_size(MAX_ANSWER).handshake(stream).await.ok()?;
    let exchange = async move {
        let answer = sender.send_request(request).await.ok()?;
        // Another job's pod may have taken the address since the index last heard of this one.
        if !answer.status().is_success() || answer.headers().get(ATTEMPT_HEADER)? != &*pod.attempt_id {
            return None;
        }
        Some(Limited::new(answer.into_body(), MAX_ANSWER).collect().await.ok()?.to_bytes())
    };
    tokio::join!(exchange, connection).0
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
    use tokio::net::TcpListener;

    use super::*;

    /// Calls a server that answers as an agent does.
    async fn answered(status: &str, attempt_id: &str, body: &str) -> Option<Bytes> {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let serve = async {
            let mut stream = BufReader::new(listener.accept().await.unwrap().0);
            let mut request = String::new();
            while !request.ends_with("\n\r\n") {
                assert_ne!(stream.read_line(&mut request).await.unwrap(), 0);
            }
            assert!(request.starts_with("GET /status ") && request.contains(": Bearer job\r\n"), "{request}");
            let headers = format!(
                "content-length: {}\r\nconnection: close\r\n{ATTEMPT_HEADER}: {attempt_id}",
                body.len()
            );
            let _ =
                stream.write_all(format!("HTTP/1.1 {status}\r\n{headers}\r\n\r\n{body}").as_bytes()).await;
        };
        let pod = Pod {
            job_uid: "job".into(),
            attempt_id: "own".into(),
            address: Some(address.ip()),
            ..Pod::default()
        };
        tokio::join!(call(&pod, address.port(), Method::GET, STATUS_PATH), serve).0
    }

    #[tokio::test]
    async fn only_a_short_successful_answer_from_the_same_attempt_counts() {
        assert_eq!(answered("200 OK", "own", "{}").await, Some("{}".into()));
        assert_eq!(answered("403 Forbidden", "own", "{}").await, None);
        assert_eq!(answered("200 OK", "other", "{}").await, None);
        assert_eq!(answered("200 OK", "own", &" ".repeat(MAX_ANSWER + 1)).await, None);
    }
}
