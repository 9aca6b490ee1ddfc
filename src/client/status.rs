//! The part of a job's status that users may build on.

use std::ops::Deref;

use serde::{Serialize, Serializer};
use serde_json::{Value, json};

use crate::api::{Progress, TrainingJobStatus};

/// A status as it is stored, less the operator's own notes: its `progress` is empty, and its JSON has none.
pub struct PublicStatus(TrainingJobStatus);

impl PublicStatus {
    pub(super) fn new(status: &TrainingJobStatus) -> Self {
        Self(TrainingJobStatus { progress: Progress::default(), ..status.clone() })
    }
}

impl Deref for PublicStatus {
    type Target = TrainingJobStatus;

    fn deref(&self) -> &TrainingJobStatus {
        &self.0
    }
}

impl Serialize for PublicStatus {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut status = json!(self.0);
        if let Value::Object(fields) = &mut status {
            fields.remove("progress");
        }
        status.serialize(serializer)
    }
}
