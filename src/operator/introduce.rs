//! Tells waiting agents their leader's own address.
//!
//! The leader's Service works only after kube-proxy's next sync, which some clusters hold back for 10 s. This is
//! a short cut: a gang that hears nothing meets by the Service.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::channel::mpsc;
use http::Method;
use tokio::time::{Instant, sleep, timeout_at};

use super::call::call;
use super::{Context, Key, lock};
use crate::lifecycle::Pod;
use crate::protocol::LEADER_PATH;

/// A pod has its address a moment before its agent listens. If the image takes longer, the container's start
/// brings another try.
const PATIENCE: Duration = Duration::from_secs(2);
const PAUSE: Duration = Duration::from_millis(20);
const CONCURRENT_CALLS: usize = 64;

pub struct Introduction {
    member: Arc<Pod>,
    leader: IpAddr,
    /// It runs in the queue too, so that agents which cannot be reached build up no backlog.
    deadline: Instant,
}

pub fn queue(context: &Context, job: &Key) {
    let deadline = Instant::now() + PATIENCE;
    for (member, leader) in lock(&context.index).take_unintroduced(job) {
        enqueue(context, Introduction { member, leader, deadline });
    }
}

pub async fn members(context: &Context, queued: mpsc::UnboundedReceiver<Introduction>) {
    let introduce = async |introduction: Introduction| {
        let path = format!("{LEADER_PATH}{}", introduction.leader);
        let answer = timeout_at(introduction.deadline, call(&introduction.member, Method::PUT, &path)).await;
        // To the back of the queue, so that agents which do not listen yet hold up none that do.
        if answer == Ok(None) {
            sleep(PAUSE).await;
            enqueue(context, introduction);
        }
    };
    let timely = queued.filter(|introduction| std::future::ready(Instant::now() < introduction.deadline));
    timely.for_each_concurrent(CONCURRENT_CALLS, introduce).await;
}

fn enqueue(context: &Context, introduction: Introduction) {
    // It fails only while the operator shuts down.
    let _ = context.introductions.unbounded_send(introduction);
}
