//! The leader's rounds of asking every member where its ranks are, and the suspect that they turn up.

use std::collections::BTreeSet;
use std::time::Duration;

use super::{Time, ToMember};
use crate::protocol::{MemberId, Stacks, Suspect, Symptom};

/// How long the members have to answer.
const PATIENCE: Duration = Duration::from_secs(10);
/// How long after a collective's timeout a failure is put down to it. NCCL takes a minute to abort.
const TIMEOUT_MEMORY: Duration = Duration::from_secs(120);

#[derive(Default)]
pub struct Diagnosis {
    round: u64,
    open: Option<Survey>,
    /// When a collective last timed out.
    timeout_time: Option<Time>,
    suspect: Option<Suspect>,
    /// The stacks of the round that has just ended, with its reason.
    pub finished: Option<(Option<Symptom>, Stacks)>,
}

struct Survey {
    /// There is none if a user has asked.
    symptom: Option<Symptom>,
    members: BTreeSet<MemberId>,
    awaited: BTreeSet<MemberId>,
    until: Time,
    stacks: Stacks,
}

impl Diagnosis {
    /// Begins a round, unless an earlier one serves. Returns the question for the members.
    pub fn ask(
        &mut self,
        symptom: Option<Symptom>,
        members: &BTreeSet<MemberId>,
        now: Time,
    ) -> Option<ToMember> {
        self.forget_old_timeout(now);
        match symptom {
            None if self.open.is_some() => return None,
            Some(Symptom::Timeout(_) | Symptom::Crash(_)) if self.timeout_time.is_some() => return None,
            Some(Symptom::Timeout(_)) => self.timeout_time = Some(now),
            None | Some(Symptom::Hang | Symptom::Crash(_)) => {}
        }
        self.round += 1;
        let (members, awaited) = (members.clone(), members.clone());
        self.open =
            Some(Survey { symptom, members, awaited, until: now + PATIENCE, stacks: Stacks::default() });
        Some(ToMember::Inspect(self.round))
    }

    pub fn hear(&mut self, member: MemberId, round: u64, stacks: Stacks) {
        if round == self.round
            && let Some(survey) = &mut self.open
            && survey.awaited.remove(&member)
        {
            stacks.groups.into_iter().for_each(|group| survey.stacks.add(group));
        }
    }

    pub fn deadline(&self) -> Option<Time> {
        self.open.as_ref().map(|survey| survey.until)
    }

    /// Ends the round if all have answered, or its time is up.
    pub fn settle(&mut self, now: Time) {
        let Some(survey) = self.open.take_if(|survey| survey.awaited.is_empty() || now >= survey.until)
        else {
            return;
        };
        let unanswered = survey.awaited.iter().map(|member| member.replica).collect();
        let stacks = Stacks { unanswered, ..survey.stacks }.sorted();
        if let Some(symptom) = survey.symptom {
            // The rank that holds the others up may be just the one whose replica did not answer.
            let suspect = if stacks.unanswered.is_empty() { stacks.suspect(symptom) } else { None };
            self.suspect = suspect.and_then(|suspect| {
                let member = survey.members.iter().rfind(|member| member.replica == suspect.replica)?;
                Some(Suspect { incarnation: member.incarnation, ..suspect })
            });
        }
        self.finished = Some((survey.symptom, stacks));
    }

    /// Whether the ranks should not be stopped yet. A plain crash's restart waits for no stacks.
    pub fn is_worth_waiting_for(&self) -> bool {
        let symptom = self.open.as_ref().and_then(|survey| survey.symptom);
        matches!(symptom, Some(Symptom::Hang | Symptom::Timeout(_)))
    }

    /// Returns the suspect of the start that is ending. No later answer changes it.
    pub fn conclude(&mut self, now: Time) -> Option<Suspect> {
        self.forget_old_timeout(now);
        self.timeout_time = None;
        if let Some(survey) = &mut self.open {
            survey.symptom = None;
        }
        self.suspect.take()
    }

    fn forget_old_timeout(&mut self, now: Time) {
        if self.timeout_time.take_if(|time| now >= *time + TIMEOUT_MEMORY).is_some() {
            self.suspect = None;
        }
    }
}
