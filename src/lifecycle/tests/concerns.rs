//! Concerns in the status, the verdicts that they lead to, and which nodes they count against.

use super::*;
use crate::api::ConcernType::{self, *};
use crate::api::RuleAction;
use crate::protocol::{Evidence, Finding, Sample, Signature};

impl Story {
    /// The agents end the attempt on a failure of this replica.
    fn fails(
        &mut self,
        replica: u32,
        evidence: Evidence,
        ruling: Option<(ConcernType, RuleAction)>,
    ) -> &mut Self {
        self.agents_report(Cause::Exit, Some(1));
        self.each(|pod| {
            let ending = pod.report.as_mut().unwrap().ending.as_mut().unwrap();
            (ending.replica, ending.evidence) = (Some(replica), Some(evidence.clone().into()));
            (ending.concern, ending.action) = ruling.unzip();
        });
        self.settled()
    }

    fn finds(&mut self, kinds: &[ConcernType]) -> &mut Self {
        let finding = |&kind| Finding {
            kind,
            since: 900,
            rank: Some(1),
            replica: Some(1),
            message: "it is odd".into(),
        };
        let concerns = kinds.iter().map(finding).collect();
        self.pod(0).sample = Some(Sample { step: Some(5), concerns, ..Sample::default() }.into());
        self.after(1)
    }

    fn concerns(&self) -> Vec<&str> {
        self.status().concerns.iter().map(|concern| &*concern.kind).collect()
    }

    /// The status and the reason of a condition.
    fn condition(&self, kind: &str) -> Option<(&str, &str)> {
        self.status().conditions.iter().find(|it| it.type_ == kind).map(|it| (&*it.status, &*it.reason))
    }
}

fn known(signature: Signature, step: u64) -> Evidence {
    Evidence { signature: Some(signature), step: Some(step), ..Evidence::default() }
}

fn saying(error: &str) -> Evidence {
    Evidence { error: Some(error.into()), ..Evidence::default() }
}

#[test]
fn a_concern_is_one_event_and_makes_the_job_unhealthy_but_leaves_it_ready() {
    let mut story = Story::running("");
    let before = story.status().clone();
    assert_eq!(story.condition("Healthy"), Some(("True", "NoConcern")));
    let with = story.finds(&[NoProgress]).status().clone();
    assert_eq!((&*with.message, with.concerns[0].node.as_deref()), ("Running, but it is odd", Some("node1")));
    assert_eq!(story.condition("Healthy"), Some(("False", "NoProgress")));
    assert_eq!(story.condition("Ready"), Some(("True", "Running")));
    let [event] = &events(&before, &with, &[])[..] else { panic!("not one") };
    assert!(event.warning && event.reason == "NoProgress" && event.note.contains("`muster stacks`"));
    assert_eq!(events(&with, story.after(60).status(), &[]), []);
    assert_eq!(story.finds(&[]).condition("Healthy"), Some(("True", "NoConcern")));
}

#[test]
fn only_the_concerns_about_the_result_outlive_the_job_and_its_pods() {
    let mut story = Story::running("");
    story.finds(&[Diverged, StartedOver, Idle]).each(|pod| pod.trainer = exited(0));
    story.after(1).observed.pods.clear();
    assert_eq!(story.after(1).concerns(), ["Diverged", "StartedOver"]);
    assert_eq!(
        (story.status().phase, story.condition("Healthy")),
        (Some(Phase::Succeeded), Some(("False", "Diverged")))
    );
    story.job.restart_request = Some("again".into());
    assert_eq!(story.after(1).concerns(), [""; 0]);
}

#[test]
fn a_listed_error_fails_the_job_when_it_repeats_at_one_step() {
    use Signature::{DeviceMemory, IllegalAccess, Network};
    for (spec, first, (replica, second), fails) in [
        ("", known(DeviceMemory, 7), (1, known(DeviceMemory, 7)), true),
        ("", known(DeviceMemory, 7), (1, known(DeviceMemory, 8)), false),
        ("", known(Network, 7), (1, known(Network, 7)), false),
        ("", known(IllegalAccess, 7), (1, known(IllegalAccess, 7)), false),
        ("", known(IllegalAccess, 7), (0, known(IllegalAccess, 7)), true),
        ("failurePolicy: {maxRestarts: 3}", known(DeviceMemory, 7), (1, known(DeviceMemory, 7)), false),
        (
            "failurePolicy: {rules: [{when: ProgramError, action: Report}]}",
            known(DeviceMemory, 7),
            (1, known(DeviceMemory, 7)),
            false,
        ),
    ] {
        let mut story = Story::running(spec);
        story.fails(1, first, None).start();
        let status = story.fails(replica, second, None).status().clone();
        assert_eq!(status.phase == Some(Phase::Failed), fails, "{spec} {:?}", status.failures);
        if fails {
            assert_eq!((story.concerns(), status.restarts), (vec!["ProgramError"], 1));
            assert!(status.avoided_nodes.is_empty() && status.progress.suspect_nodes.is_empty());
        }
    }
}

#[test]
fn a_node_is_avoided_only_on_evidence_against_it() {
    let avoided = |failures: &[(u32, Evidence)]| {
        let mut story = Story::running("failurePolicy: {maxRestarts: 9}");
        failures.iter().for_each(|(replica, evidence)| story.fails(*replica, evidence.clone(), None).start());
        story.status().avoided_nodes.clone()
    };
    let [typo, other] = ["NameError: at 0x12", "NameError: at 0x34"].map(saying);
    let cleared = Evidence { node_at_fault: Some(false), ..Evidence::default() };
    assert_eq!(avoided(&[(1, typo.clone()), (1, typo.clone())]), ["node1"]);
    assert_eq!(avoided(&[(1, typo.clone()), (1, typo.clone()), (0, saying("KeyError"))]), ["node1"]);
    assert_eq!(avoided(&[(1, typo.clone()), (1, typo), (0, other.clone()), (0, other)]), [""; 0]);
    assert_eq!(avoided(&[(1, cleared.clone()), (1, cleared)]), [""; 0]);
}

#[test]
fn a_broken_device_costs_no_restart_and_its_concern_passes_once_the_ranks_run_again() {
    let mut story = Story::running("failurePolicy: {maxRestarts: 0}");
    for replica in [1, 0] {
        story.fails(replica, saying("RuntimeError: ECC"), Some((HardwareError, RuleAction::ReplaceNode)));
        assert_eq!((story.concerns(), story.status().restarts), (vec!["HardwareError"], 0));
        story.start();
    }
    assert_eq!(story.status().avoided_nodes, ["node1", "node0"]);
    assert_eq!(story.after(30).concerns(), ["HardwareError"]);
    assert_eq!(story.after(45).concerns(), [""; 0]);
}

#[test]
fn a_rule_suspends_the_job_until_the_restart_annotation_changes() {
    let mut story = Story::running("");
    story.fails(1, Evidence::default(), Some((Idle, RuleAction::Suspend))).observed.pods.clear();
    assert_eq!((story.seconds_until_pods(), story.concerns()), (None, vec!["Idle"]));
    assert_eq!(story.outcome(), (Phase::Suspended, "Error", Some(1), 0, 0));
    story.job.restart_request = Some("now".into());
    story.start();
    assert_eq!((story.status().run, story.status().restarts, story.concerns()), (1, 0, vec![]));
}

#[test]
fn a_missing_image_is_waited_for_once_and_an_invalid_name_not_at_all() {
    let waiting = |spec: &str, why: &str| {
        let mut story = Story::new(spec);
        story.make_pods();
        story.pod(0).trainer = Trainer::Waiting(Some(why.into()));
        story.after(1);
        story
    };
    let mut missing = waiting("", "ErrImagePull: failed to resolve reference: not found");
    missing.pod(0).trainer = Trainer::Waiting(Some("ImagePullBackOff: Back-off pulling image".into()));
    assert_eq!(
        (missing.after(1790).outcome().0, missing.concerns()),
        (Phase::Starting, vec!["ImageMissing"])
    );
    assert_eq!(missing.after(10).outcome(), (Phase::Failed, "ImageMissing", Some(0), 0, 0));

    assert_eq!(waiting("", "InvalidImageName: no such format").outcome().0, Phase::Failed);
    let ruled = "failurePolicy: {rules: [{when: ImageMissing, afterSeconds: 60, action: Suspend}]}";
    assert_eq!(waiting(ruled, "ErrImageNeverPull: absent").after(60).outcome().0, Phase::Suspended);
    let mut slow = waiting("", "ErrImagePull: i/o timeout");
    assert_eq!(
        (slow.after(1800).outcome().0, slow.outcome().1, slow.concerns()),
        (Phase::Restarting, "StartTimeout", vec![])
    );
}
