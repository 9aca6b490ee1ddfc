//! The errors that the replicas give in one failure. Where several give the same, no one node is its cause.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::protocol::{ConcernType, Evidence, Failure, Policy, Signature, is_same_error};

/// How long the other replicas have to give an error of their start too. Imports take longer on some nodes.
pub const STARTUP_PATIENCE: Duration = Duration::from_secs(30);

/// The first evidence of each replica that has had a failure.
#[derive(Default)]
pub struct Witnesses(BTreeMap<u32, Evidence>);

impl Witnesses {
    pub fn hear(&mut self, replica: u32, failure: &Failure) {
        let evidence = || failure.evidence.as_deref().cloned().unwrap_or_default();
        self.0.entry(replica).or_insert_with(evidence);
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// The blamed failure with what the others add. `replicas` counts those that could have given an error.
    pub fn weigh(&self, mut blamed: Failure, replicas: usize, has_trained: bool, policy: &Policy) -> Failure {
        let Some(evidence) = blamed.evidence.as_deref_mut() else { return blamed };
        let is_startup = evidence.signature == Some(Signature::Startup);
        let agrees = |other: &&Evidence| match (&evidence.error, &other.error) {
            _ if is_startup => other.signature == evidence.signature,
            (Some(own), Some(other)) => is_same_error(own, other),
            _ => false,
        };
        let agreeing = self.0.values().filter(agrees).count();
        if is_startup && !has_trained && agreeing == replicas {
            blamed.concern = Some(ConcernType::ProgramError);
            blamed.action = policy.action_after_program_error(blamed.action);
        } else if agreeing > 1 && 2 * agreeing > replicas {
            evidence.node_at_fault = Some(false);
        } else if is_startup && !has_trained {
            evidence.node_at_fault = Some(true);
        }
        blamed
    }
}
