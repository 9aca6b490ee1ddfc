//! What an agent knows of its attempt, and how that fits in a termination message.

use std::cell::Cell;
use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use serde_with::{As, DefaultOnError, skip_serializing_none};

use super::{
    Cause, ConcernType, Counters, Evidence, MemberId, RestartWait, RuleAction, Sample, Signature, Suspect,
    is_default,
};

/// What has happened in an attempt so far. The operator decides what its `ending` costs.
#[serde_with::apply(_ => #[serde(skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Report {
    /// They count restarts in place, but not the `ending`.
    #[serde_with(skip_apply)]
    pub counters: Counters,
    #[serde_with(skip_apply)]
    pub outcome: Outcome,
    /// When the ranks last started, in Unix seconds.
    pub started_at: Option<i64>,
    /// What ended the attempt.
    pub ending: Option<Failure>,
    /// Whether only this pod exits on the `ending`, while the others wait for its replacement.
    pub alone: bool,
    /// Whether it has succeeded though some ranks could not exit.
    pub stuck_at_exit: bool,
    /// How many resizes came before the agent's present place. `started_at` and all that names a pod are of that size.
    #[serde(rename = "seating")]
    pub resize_count: u32,
    /// How many pods had been replaced when the ranks last started.
    pub replacements: u32,
    /// Charged restarts that the operator has paid for in this attempt, and that `counters` leaves out.
    pub paid: u32,
    /// What has stopped the ranks, while the agent waits for a replacement.
    pub pause: Option<Failure>,
    /// The peers that have been silent for the lost timeout.
    pub silent: Vec<MemberId>,
    /// Whether it is a replacement that has tried for the lost timeout to join its gang.
    pub cannot_reach_leader: bool,
    pub restart_wait: Option<RestartWait>,
    /// The pods that a charged failure has been blamed on. A pod that is blamed again is replaced.
    pub blamed: BTreeSet<MemberId>,
    /// The latest failures that were restarted in place, oldest first.
    pub recovered: Vec<Failure>,
    /// What the replica's ranks wrote last, if the agent was killed before it had an `ending`.
    /// Only a termination message has it, so it never changes a polled report.
    #[serde(skip)]
    pub last_lines: String,
}

/// What a running agent says on its status port.
#[skip_serializing_none]
#[derive(Serialize, Deserialize)]
pub struct Answer {
    #[serde(flatten)]
    pub report: Report,
    /// The training so far, which only a leader knows.
    pub sample: Option<Sample>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    Succeeded,
    Failed,
    /// No verdict yet. In a termination message: the agent was killed.
    #[default]
    #[serde(other)]
    Open,
}

/// The first thing to break.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Failure {
    /// In Unix seconds.
    pub time: i64,
    pub cause: Cause,
    pub replica: Option<u32>,
    /// Which of that replica's pods it was.
    #[serde(skip_serializing_if = "is_default")]
    pub incarnation: u32,
    pub rank: Option<u32>,
    /// After a signal, 128 plus its number.
    pub exit_code: Option<i32>,
    /// For a recovered failure: whether it used one of `maxRestarts`.
    pub charged: bool,
    /// For a recovered failure: how long it took until the ranks had started again.
    pub down_seconds: Option<u32>,
    /// The process's last lines, or the agent's own explanation.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub message: String,
    pub suspect: Option<Box<Suspect>>,
    /// A later agent may know other kinds and actions.
    #[serde(deserialize_with = "As::<DefaultOnError>::deserialize")]
    pub concern: Option<ConcernType>,
    /// What a rule, or the concern's default, says to do.
    #[serde(deserialize_with = "As::<DefaultOnError>::deserialize")]
    pub action: Option<RuleAction>,
    pub evidence: Option<Box<Evidence>>,
}

impl Failure {
    /// The most bytes in a `message`.
    pub const MAX_MESSAGE: usize = 1024;
    /// The `exit_code` after SIGABRT.
    pub const ABORTED: i32 = 128 + 6;
    /// The `exit_code` after SIGKILL.
    pub const KILLED: i32 = 128 + 9;
    /// The `exit_code` after SIGTERM.
    pub const TERMINATED: i32 = 128 + 15;

    pub fn signature(&self) -> Option<Signature> {
        self.evidence.as_ref()?.signature
    }

    /// Whether a rank ended with an exception that is only the program's.
    pub fn is_plain_exception(&self) -> bool {
        let is_plain = self.evidence.as_ref().is_some_and(|evidence| evidence.is_plain_exception());
        self.cause == Cause::Exit && is_plain && !self.is_hang()
    }

    /// The culprit, if the failure is evidence against its pod. A second such failure replaces that pod.
    pub fn suspect_pod(&self) -> Option<MemberId> {
        self.culprit().filter(|_| !self.is_plain_exception())
    }

    /// The pod in which it showed.
    pub fn member(&self) -> Option<MemberId> {
        Some(MemberId { replica: self.replica?, incarnation: self.incarnation })
    }

    /// Whether the ranks had been waiting for a whole timeout, muster's or their collective's.
    pub fn is_hang(&self) -> bool {
        self.cause == Cause::Hang || self.suspect.as_ref().is_some_and(|suspect| suspect.blamed)
    }

    /// The pod that it counts against.
    pub fn culprit(&self) -> Option<MemberId> {
        let suspect = self.suspect.as_ref().filter(|suspect| suspect.blamed);
        suspect.map(|it| MemberId { replica: it.replica, incarnation: it.incarnation }).or(self.member())
    }
}

impl Report {
    /// The most entries in `recovered`.
    pub const MAX_RECOVERED: usize = 5;
    /// The most entries in `silent` and in `blamed`.
    pub const MAX_MEMBERS: usize = 64;
    /// The kubelet reads only the end of a longer termination message.
    const MAX_ENCODED: usize = 4096;
    /// Starts the line of the ending's suspect, to tell it from a recovered failure's.
    const SUSPECT_MARK: &str = "suspect ";
    /// The same for its evidence.
    const EVIDENCE_MARK: &str = "evidence ";

    /// The report once this failure has ended the attempt.
    pub fn failed(self, ending: Failure) -> Self {
        Self { outcome: Outcome::Failed, ending: Some(ending), ..self }
    }

    /// A key that orders the reports of one gang by age. They can differ, since agents hear of a start one by one.
    pub fn freshness(&self) -> (u32, u32, usize) {
        let Counters { restarts, disruptions, starts, .. } = self.counters;
        (restarts.saturating_add(disruptions), starts, self.recovered.len())
    }

    /// Lines of JSON, the most needed first, since the kubelet may cut all but the first 512 bytes:
    /// the report without its text, the ending's message or else the last lines, the ending's evidence and
    /// suspect, the sample, then the recovered failures, newest first.
    pub fn encode(&self, sample: &Sample) -> String {
        // Only running agents, and the operator's polls of them, have a use for these.
        let mut head =
            Self { paid: 0, pause: None, silent: Vec::new(), blamed: BTreeSet::new(), ..self.clone() };
        (head.cannot_reach_leader, head.restart_wait) = (false, None);
        let recovered = std::mem::take(&mut head.recovered);
        let message = head.ending.as_mut().map(|ending| std::mem::take(&mut ending.message));
        let suspect = head.ending.as_mut().and_then(|ending| ending.suspect.take());
        let evidence = head.ending.as_mut().and_then(|ending| ending.evidence.take());
        let room = Cell::new(Self::MAX_ENCODED);
        let fit = |line: String| {
            room.set(room.get().checked_sub(line.len())?);
            Some(line)
        };
        let front = [line(&head), line(message.as_ref().unwrap_or(&self.last_lines))];
        let front = String::from_iter(front.into_iter().map_while(fit));
        let evidence = evidence.and_then(|evidence| fit(Self::EVIDENCE_MARK.to_owned() + &line(&evidence)));
        let suspect = suspect.and_then(|suspect| fit(Self::SUSPECT_MARK.to_owned() + &line(&suspect)));
        // An empty sample shows that none has been cut off, so that the values of earlier attempts are the final ones.
        let has_sample = !sample.is_empty()
            || !sample.concerns.is_empty()
            || (self.outcome == Outcome::Succeeded && self.counters.starts > 1);
        let sample = has_sample.then(|| sample.encode(room.get())).and_then(fit);
        let in_brief = |failure: &Failure| line(&Failure { message: String::new(), ..failure.clone() });
        let recovered = recovered.iter().rev().map_while(|it| fit(line(it)).or_else(|| fit(in_brief(it))));
        [front].into_iter().chain(evidence).chain(suspect).chain(sample).chain(recovered).collect()
    }

    /// Reads what is left of an encoded report. The user's process can write that file too, so trust nothing.
    pub fn decode(encoded: &str) -> Option<Self> {
        let mut lines = encoded[..encoded.floor_char_boundary(Self::MAX_ENCODED)].lines();
        let head = lines.next().filter(|head| head.starts_with("{\"counters\":"))?;
        let mut report: Self = serde_json::from_str(head).ok()?;
        let text = lines.next().and_then(|line| serde_json::from_str(line).ok()).unwrap_or_default();
        match &mut report.ending {
            Some(ending) => {
                ending.message = text;
                let marked =
                    |mark| lines.clone().find_map(|line| line.strip_prefix(mark)).unwrap_or_default();
                ending.suspect = serde_json::from_str(marked(Self::SUSPECT_MARK)).ok();
                ending.evidence = serde_json::from_str(marked(Self::EVIDENCE_MARK)).ok();
            }
            None => report.last_lines = text,
        }
        let lines = lines.skip_while(|line| !line.starts_with('{'));
        report.recovered =
            lines.map_while(|line| serde_json::from_str(line).ok()).take(Self::MAX_RECOVERED).collect();
        report.recovered.reverse();
        Some(report)
    }

    /// What is worth keeping of a polled report. Anything can answer on a pod's port, so its size is bounded here.
    pub fn bounded(&self) -> Self {
        let cut = |failure: &Failure| {
            let message = failure.message[..failure.message.floor_char_boundary(Failure::MAX_MESSAGE)].into();
            let suspect = failure.suspect.clone().map(|suspect| suspect.bounded().into());
            let evidence = failure.evidence.clone().map(|evidence| evidence.bounded().into());
            Failure { message, suspect, evidence, ..*failure }
        };
        Self {
            ending: self.ending.as_ref().map(cut),
            recovered: self.recovered.iter().take(Self::MAX_RECOVERED).map(cut).collect(),
            silent: self.silent.iter().take(Self::MAX_MEMBERS).copied().collect(),
            pause: None,
            blamed: BTreeSet::new(),
            last_lines: String::new(),
            ..*self
        }
    }

    /// The report without anything that a rank wrote, or that shows its code.
    pub fn redacted(mut self) -> Self {
        let failures = self.ending.iter_mut().chain(&mut self.pause).chain(&mut self.recovered);
        for failure in failures {
            failure.message.clear();
            failure.evidence.iter_mut().for_each(|evidence| evidence.error = None);
            if let Some(suspect) = &mut failure.suspect {
                suspect.location.clear();
                suspect.stack.clear();
            }
        }
        self.last_lines.clear();
        self
    }
}

fn line(value: &impl Serialize) -> String {
    serde_json::to_string(value).unwrap_or_default() + "\n"
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn widest(message: &str) -> Report {
        let most = u32::MAX;
        let failure = |time| Failure {
            time,
            cause: Cause::OutOfMemory,
            replica: Some(most),
            incarnation: most,
            rank: Some(most),
            exit_code: Some(i32::MIN),
            charged: false,
            down_seconds: Some(most),
            message: message.into(),
            concern: Some(ConcernType::HardwareError),
            action: Some(RuleAction::ReplaceNode),
            suspect: None,
            evidence: None,
        };
        Report {
            counters: Counters {
                starts: most,
                restarts: most,
                disruptions: most,
                excused: most,
                forgiven: most,
                clean_seconds: most,
            },
            alone: true,
            replacements: most,
            outcome: Outcome::Succeeded,
            started_at: Some(i64::MIN),
            ending: Some(failure(i64::MIN)),
            recovered: (1..=5).map(failure).collect(),
            ..Report::default()
        }
    }

    #[test]
    fn a_report_survives_encoding() {
        let report = widest("ValueError: \"é\"\nbye");
        assert_eq!(Report::decode(&report.encode(&Sample::default())), Some(report));
    }

    #[test]
    fn a_polled_report_is_kept_small_whatever_was_answered() {
        let mut huge = widest(&"é".repeat(30_000));
        huge.recovered.resize(20_000, Failure::default());
        huge.silent = vec![MemberId::default(); 20_000];
        assert!(serde_json::to_string(&huge.bounded()).unwrap().len() < 10 << 10);
        assert_eq!(widest("boom").bounded(), widest("boom"));
    }

    #[test]
    fn last_lines_are_only_in_a_termination_message() {
        let report = Report { ending: None, last_lines: "step 1\nstep 2".into(), ..widest("earlier") };
        assert!(!serde_json::to_string(&report).unwrap().contains("step"));
        assert_eq!(Report::decode(&report.encode(&Sample::default())), Some(report));
    }

    #[test]
    fn a_sample_follows_the_report_and_leaves_it_its_ending() {
        let metrics = (0..32).map(|index| (format!("{index:064}"), "1".into())).collect();
        let (report, sample) = (
            widest(&"x".repeat(Failure::MAX_MESSAGE)),
            Sample { metrics, is_saved: true, ..Sample::default() },
        );
        let encoded = report.encode(&sample);
        assert!(encoded.len() <= 4096);
        assert_eq!(Report::decode(&encoded).unwrap().ending, report.ending);
        assert_eq!(Sample::decode(&encoded), Some(sample));

        let (report, sample) =
            (widest("boom"), Sample { step: Some(7), is_saved: true, ..Sample::default() });
        let encoded = report.encode(&sample);
        assert_eq!((Report::decode(&encoded), Sample::decode(&encoded[..600])), (Some(report), Some(sample)));
    }

    #[test]
    fn a_suspect_keeps_out_of_the_first_line_and_a_sample_makes_room_for_it() {
        let mut report = widest(&"x".repeat(Failure::MAX_MESSAGE));
        let suspect = Suspect { location: "l".repeat(9999), stack: "s".repeat(9999), ..Suspect::default() };
        report.ending.as_mut().unwrap().suspect = Some(suspect.bounded().into());
        let metrics = (0..32).map(|index| (format!("{index:064}"), "1".into())).collect();
        let encoded = report.encode(&Sample { step: Some(7), metrics, ..Sample::default() });
        assert!(encoded.len() <= 4096 && Report::decode(&encoded[..512]).is_some());
        assert_eq!(Report::decode(&encoded).unwrap().ending, report.ending);
        assert_eq!(Sample::decode(&encoded).unwrap().step, Some(7));
        assert!(!report.redacted().encode(&Sample::default()).contains("sss"));
    }

    #[test]
    fn the_first_512_bytes_stand_alone() {
        let report = widest(&"x".repeat(Failure::MAX_MESSAGE));
        let encoded = report.encode(&Sample::default());
        assert!(encoded.len() <= 4096);
        let cut = Report::decode(&encoded[..512]).unwrap();
        assert_eq!(cut, Report { recovered: vec![], ..report.redacted() });
    }

    #[test]
    fn the_first_format_stays_readable_and_later_fields_are_ignored() {
        let stored = concat!(
            r#"{"counters":{"starts":2,"restarts":1,"disruptions":0,"excused":0},"outcome":"Failed","later":1,"#,
            r#""startedAt":9,"ending":{"time":12,"cause":"Exit","replica":1,"rank":3,"exitCode":2,"charged":false}}"#,
            "\n\"boom\"\n",
            r#"{"time":8,"cause":"Newer","charged":true,"message":"first"}"#,
        );
        let report = Report::decode(stored).unwrap();
        assert_eq!((report.counters.starts, report.counters.restarts), (2, 1));
        assert_eq!((report.outcome, report.started_at), (Outcome::Failed, Some(9)));
        let ending = report.ending.unwrap();
        assert_eq!((ending.cause, ending.rank, ending.exit_code), (Cause::Exit, Some(3), Some(2)));
        assert_eq!(ending.message, "boom");
        assert_eq!((report.recovered[0].cause, report.recovered[0].charged), (Cause::Unknown, true));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn damage_after_the_head_leaves_the_counters(at in 0..4000usize, junk in any::<Vec<u8>>()) {
            let report = widest(&"é".repeat(300));
            let mut bytes = report.encode(&Sample::default()).into_bytes();
            bytes.truncate(at);
            bytes.extend(junk.repeat(100));
            let decoded = Report::decode(&String::from_utf8_lossy(&bytes));
            prop_assert!(at < 512 || decoded.unwrap().counters == report.counters);
        }
    }
}
