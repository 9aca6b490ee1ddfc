//! What a decision is shown: the job, its pods, other facts of the cluster, and how the last actions went.

pub mod job;
pub mod pod;
pub mod text;

use std::collections::BTreeMap;
use std::sync::Arc;

use self::pod::Pod;
use crate::api::Held;
use crate::scheduling::kueue::{Admission, Quota};

/// Facts that hold for a whole pass over a job.
#[derive(Clone, Debug, Default)]
pub struct Observed {
    /// The pods that carry the job's name, whichever job of that name made them.
    pub pods: Vec<Arc<Pod>>,
    /// Where the job stands with Kueue, if it names a queue.
    pub admission: Option<Admission>,
    pub quota: Option<Quota>,
    /// Whether [`Query::LiveView`] has been answered.
    pub live: bool,
    /// The answers to the other queries.
    pub default_queue: Option<DefaultQueue>,
    pub missing_code: Option<Option<String>>,
    pub plans_at: BTreeMap<u32, bool>,
}

/// A fact that costs too much to find out before a decision turns on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Query {
    /// Read the pods, and then the job, from the API server. A cache can lack a pod, or the reason for its end.
    LiveView,
    /// Does the namespace have a LocalQueue for jobs that name none?
    DefaultQueue,
    /// Which Secret of the job's code does not exist?
    MissingCode,
    /// Does the job plan at this size? It may have 1,000 sizes.
    PlansAt(u32),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DefaultQueue {
    Absent,
    Found,
    Unreadable(String),
}

/// What came of the last decision's actions, where no watch will show that. Only the next decision sees it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Outcomes {
    pub refusal: Option<Refusal>,
    pub released: Vec<Held>,
    pub secret: Option<SecretState>,
    /// Whether a replacement was not made, because it would differ from the gang's other pods.
    pub is_outdated: bool,
    pub spare_refusal: Option<SpareRefusal>,
}

/// Why an object could not be made.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// It is malformed, and always will be.
    Invalid(String),
    /// A quota, a policy or a missing component stands in the way.
    Denied(String),
    /// The request failed, and may work next time.
    Failed(String),
}

impl Refusal {
    pub fn why(&self) -> &str {
        let (Self::Invalid(why) | Self::Denied(why) | Self::Failed(why)) = self;
        why
    }
}

/// What came of making the job's Secret.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SecretState {
    Present,
    /// It had to be made again, with new keys, when the gang had pods already.
    Replaced,
}

/// Why a spare was not made. The gang goes on without it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SpareRefusal {
    /// It would differ from the gang's pods.
    Outdated,
    Refused(String),
}
