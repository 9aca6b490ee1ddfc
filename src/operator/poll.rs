//! Asks running leaders for their reports, so that status shows a restart in place.
//!
//! No verdict rests on an answer: if a NetworkPolicy blocks it, status is late but never wrong.

use std::time::Duration;

use futures::StreamExt;
use http::Method;

use super::call::call;
use super::{Context, lock};
use crate::lifecycle::Pod;
use crate::protocol::{Report, STATUS_PATH};

const INTERVAL: Duration = Duration::from_secs(2);
const PATIENCE: Duration = Duration::from_secs(2);
const CONCURRENT_POLLS: usize = 16;

pub async fn leaders(context: &Context) {
    loop {
        let leaders = lock(&context.index).leaders();
        // With very many jobs, each is asked less often.
        let pause = INTERVAL.max(Duration::from_millis(5).saturating_mul(leaders.len() as u32));
        let polls = futures::stream::iter(leaders).for_each_concurrent(
            CONCURRENT_POLLS,
            |(job, leader)| async move {
                let report = ask(&leader).await;
                if report.is_some_and(|report| lock(&context.index).hear(&job, &leader.uid, report)) {
                    context.trigger(job);
                }
            },
        );
        polls.await;
        tokio::time::sleep(pause).await;
    }
}

async fn ask(leader: &Pod) -> Option<Report> {
    let answer = tokio::time::timeout(PATIENCE, call(leader, Method::GET, STATUS_PATH)).await;
    serde_json::from_str(&answer.ok()??).ok()
}
