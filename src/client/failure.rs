//! One failure of a job, in the words that the operator uses for it.

use serde::Serialize;

use crate::api::FailureRecord;
use crate::lifecycle::{headline, suspicion, telling_line};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct FailureView {
    #[serde(flatten)]
    pub record: FailureRecord,
    /// Who broke and how, such as `rank 3 (replica 1 on node2) exited with code 7`.
    pub headline: String,
    /// The line of its output that is most likely to say why.
    pub telling_line: Option<String>,
    /// Such as `the suspect is rank 2 on node-b, in load (data.py:31)`.
    pub suspicion: Option<String>,
}

impl FailureView {
    pub(super) fn new(record: &FailureRecord) -> Self {
        Self {
            record: record.clone(),
            headline: headline(record),
            telling_line: record.error.as_deref().or(telling_line(&record.message)).map(str::to_owned),
            suspicion: record.suspect.as_ref().map(suspicion),
        }
    }
}
