//! Concerns as agents report them, and the one table of what is done about each.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use self::ConcernType::*;
use super::Policy;
pub use crate::api::{ConcernType, FailureRule, RuleAction};

/// A concern that the leader has about its running ranks.
#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    pub kind: ConcernType,
    /// In Unix seconds.
    pub since: i64,
    pub rank: Option<u32>,
    pub replica: Option<u32>,
    /// What was seen, as a clause.
    pub message: String,
}

impl Finding {
    pub const MAX_MESSAGE: usize = 320;
}

impl ConcernType {
    /// How long it must last before it counts, and what is then done, unless a rule says otherwise.
    fn defaults(self) -> (u32, RuleAction) {
        match self {
            NoProgress => (120, RuleAction::Report),
            Hung => (300, RuleAction::Restart),
            Idle => (1800, RuleAction::Report),
            Diverged | StartedOver | Disconnected | ImageMissing => (0, RuleAction::Report),
            ProgramError => (0, RuleAction::Fail),
            HardwareError => (0, RuleAction::ReplaceNode),
            DiskFull => (0, RuleAction::Restart),
        }
    }

    /// Whether it puts the training's result in doubt, and so stays when the job has ended.
    pub(crate) fn is_lasting(self) -> bool {
        matches!(self, Diverged | StartedOver | Disconnected)
    }
}

impl Policy {
    /// Each time after which something is done about a concern, with the action, in the order of the rules.
    pub fn actions(&self, kind: ConcernType) -> Vec<(Duration, RuleAction)> {
        let (own_time, default) = kind.defaults();
        let rules = self.rules.iter().filter(|rule| rule.when == Some(kind));
        let mut actions =
            Vec::from_iter(rules.map(|rule| (rule.after_seconds.unwrap_or(own_time), rule.action)));
        // A kind with no time of its own is reported at once, however long its rule waits.
        if actions.is_empty() || own_time == 0 {
            actions.push((own_time, default));
        }
        actions.into_iter().map(|(seconds, action)| (Duration::from_secs(seconds.into()), action)).collect()
    }

    /// What to do about a concern that has lasted this long. `None` while that is too short to count.
    pub fn action(&self, kind: ConcernType, lasted: Duration) -> Option<RuleAction> {
        self.actions(kind).into_iter().find(|(after, _)| lasted >= *after).map(|(_, action)| action)
    }

    /// How long a concern must last to count at all.
    pub fn patience(&self, kind: ConcernType) -> Duration {
        self.actions(kind).into_iter().map(|(after, _)| after).min().unwrap_or_default()
    }

    /// What to do about a rank's failure. `has_matched` says whether a rule's pattern is in its last lines.
    pub fn action_after_failure(
        &self,
        concern: Option<ConcernType>,
        has_matched: impl Fn(&FailureRule) -> bool,
    ) -> Option<RuleAction> {
        let fits =
            |rule: &&FailureRule| if rule.when.is_some() { rule.when == concern } else { has_matched(rule) };
        self.rules.iter().find(fits).map(|rule| rule.action).or(concern.map(|kind| kind.defaults().1))
    }

    /// The same once the failure has proved to be the program's. A pattern may have given it an action `before`.
    pub fn action_after_program_error(&self, before: Option<RuleAction>) -> Option<RuleAction> {
        self.action_after_failure(Some(ProgramError), |rule| Some(rule.action) == before)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::RuleAction::*;
    use super::*;

    fn policy(rules: serde_json::Value) -> Policy {
        serde_json::from_value(json!({"rules": rules})).unwrap()
    }

    #[test]
    fn the_first_rule_that_fits_replaces_the_kinds_time_and_action() {
        let ruled = policy(json!([
            {"when": "Idle", "afterSeconds": 7200, "action": "Fail"},
            {"when": "Idle", "afterSeconds": 3600, "action": "Suspend"},
            {"when": "Hung", "action": "Report"},
            {"when": "Diverged", "afterSeconds": 60, "action": "Fail"},
        ]));
        for (kind, seconds, by_default, by_rule) in [
            (Idle, 1799, None, None),
            (Idle, 1800, Some(Report), None),
            (Idle, 3600, Some(Report), Some(Suspend)),
            (Idle, 7200, Some(Report), Some(Fail)),
            (Hung, 299, None, None),
            (Hung, 300, Some(Restart), Some(Report)),
            (Diverged, 0, Some(Report), Some(Report)),
            (Diverged, 60, Some(Report), Some(Fail)),
        ] {
            let actions =
                [&Policy::default(), &ruled].map(|it| it.action(kind, Duration::from_secs(seconds)));
            assert_eq!(actions, [by_default, by_rule], "{kind} after {seconds} s");
        }
    }

    #[test]
    fn a_pattern_and_a_kind_go_by_their_order() {
        let (pattern, kind) = (
            json!({"pattern": "x", "action": "Suspend"}),
            json!({"when": "ProgramError", "action": "Report"}),
        );
        assert_eq!(policy(json!([pattern, kind])).action_after_program_error(Some(Suspend)), Some(Suspend));
        assert_eq!(policy(json!([kind, pattern])).action_after_program_error(Some(Suspend)), Some(Report));
        assert_eq!(policy(json!([pattern])).action_after_program_error(None), Some(Fail));
        assert_eq!(policy(json!([pattern, kind])).action_after_failure(None, |_| false), None);
    }
}
