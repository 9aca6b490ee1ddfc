//! A pod's place in its gang, and the labels and annotations that show it.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use serde_with::skip_serializing_none;

use super::ATTEMPT_ID_LABEL;
use crate::api::{
    ATTEMPT_LABEL, INCARNATION_LABEL, JOB_LABEL, PLACE_ANNOTATION, REPLICA_LABEL, RUN_LABEL, SPARE_LABEL,
};
use crate::plan::Identity;
use crate::protocol::MemberId;

#[skip_serializing_none]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Place {
    pub run: u32,
    pub attempt: u32,
    /// How many resizes came before it.
    #[serde(rename = "seating")]
    pub resize_count: u32,
    /// A spare has none while it waits.
    pub member: Option<MemberId>,
    /// The pod's number, if it was made as a spare.
    pub spare: Option<u32>,
}

impl Place {
    /// The labels by which muster knows a pod, each with the value that it must have, if any.
    pub fn labels(&self, identity: &Identity) -> [(&'static str, Option<String>); 7] {
        let attempt_id = Identity { run: self.run, ..identity.clone() }.attempt_id(self.attempt);
        let text = |number: Option<u32>| number.map(|number| number.to_string());
        [
            (JOB_LABEL, Some(identity.name.clone())),
            (RUN_LABEL, text(Some(self.run))),
            (ATTEMPT_LABEL, text(Some(self.attempt))),
            (ATTEMPT_ID_LABEL, Some(attempt_id)),
            (REPLICA_LABEL, text(self.member.map(|member| member.replica))),
            (
                INCARNATION_LABEL,
                text(self.member.map(|member| member.incarnation).filter(|count| *count > 0)),
            ),
            (SPARE_LABEL, if self.member.is_none() { text(self.spare) } else { None }),
        ]
    }

    /// What a pod in this place has, as a merge patch. Most pods' names say all, and they need no annotation.
    pub fn metadata(&self, identity: &Identity) -> Value {
        let mut metadata = json!({"labels": Value::from_iter(self.labels(identity))});
        if self.resize_count > 0 || self.spare.is_some() {
            metadata["annotations"] = json!({PLACE_ANNOTATION: json!(self).to_string()});
        }
        metadata
    }
}
