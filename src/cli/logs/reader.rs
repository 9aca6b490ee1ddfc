//! One pod's log, line by line.

use std::pin::Pin;

use anyhow::Result;
use futures::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt};
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::jiff::Timestamp;
use kube::api::LogParams;

use crate::cli::cluster::is_refusal;
use crate::cli::job::Handle;
use crate::cli::label::MAX_LINE;
use crate::cli::output;
use crate::client::PodView;

pub struct Line {
    pub time: Timestamp,
    /// Without its line break.
    pub text: Vec<u8>,
}

pub struct Reader {
    stream: Pin<Box<dyn AsyncBufRead>>,
    time: Timestamp,
}

impl Reader {
    pub async fn open(job: &Handle, pod: &PodView, request: LogParams) -> kube::Result<Self> {
        let container = Some(request.container.clone().unwrap_or(pod.log_container.clone()));
        let request = LogParams { container, timestamps: true, ..request };
        let stream = Box::pin(job.cluster.api::<Pod>().log_stream(&pod.name, &request).await?);
        Ok(Self { stream, time: Timestamp::UNIX_EPOCH })
    }

    pub async fn next(&mut self) -> kube::Result<Option<Line>> {
        let mut text = Vec::new();
        let read = (&mut self.stream).take(MAX_LINE).read_until(b'\n', &mut text).await;
        if read.map_err(kube::Error::ReadEvents)? == 0 {
            return Ok(None);
        }
        text.pop_if(|last| *last == b'\n');
        let stamp = text.iter().take(40).position(|byte| *byte == b' ');
        if let Some((end, time)) =
            stamp.and_then(|end| Some((end, str::from_utf8(&text[..end]).ok()?.parse().ok()?)))
        {
            self.time = time;
            text.drain(..=end);
        }
        Ok(Some(Line { time: self.time, text }))
    }
}

/// One unreadable log, as on a dead node, must not hide the others. A 401 or 403 would, so it is an error.
pub fn report_unreadable(job: &Handle, replica: u32, error: &kube::Error) -> Result<()> {
    if is_refusal(error) {
        return Err(job.cluster.explain(error));
    }
    output::note(format_args!("cannot read the log of replica {replica}: {}", job.cluster.explain(error)));
    Ok(())
}
