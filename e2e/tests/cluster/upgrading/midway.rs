//! Work that is half done when the operator changes: replacements, a waiting spare, and a sweep.

use serde_json::{Value, json};

use super::agent_images;
use crate::gated::{finish, gated, running, starts};
use crate::support::{Job, Test, cluster, items, name, text, wait_for};

/// Each trial's loss is its value of `x`.
const TRIAL: &str = r#"note "start $2"; await "go-$2"; echo "step 1 loss $2""#;

pub struct Midway<'a> {
    test: &'a Test,
    /// The release makes a replacement for it, and the present operator sees that through.
    upgraded: Job<'a>,
    spared: Job<'a>,
}

impl<'a> Midway<'a> {
    pub fn submit(test: &'a Test) -> Self {
        let job = test.scripted("trial", &format!("MUSTER_JOB=trials\n{TRIAL}"), "{}");
        test.apply(json!({
            "apiVersion": "muster.dev/v1alpha1",
            "kind": "TrainingSweep",
            "metadata": {"name": "sweep"},
            "spec": {
                "objective": {"metric": "loss"},
                "parameters": {"x": {"values": [3, 2, 1, 4]}},
                "job": {"spec": job.0["spec"]},
            },
        }));
        test.write("go-3", "");
        let spared = test.submit(gated(test, "spared", "{replicas: 2, failurePolicy: {spares: 1}}"));
        Self { test, upgraded: submit_with_own_room(test, "upgraded"), spared }
    }

    pub fn before_upgrade(&self) {
        self.begin_replacement(&self.upgraded);
        running(self.test, &self.spared, 2);
        self.spared.wait("its spare", |status| status["spares"] == "1/1");
        self.sweep_runs_trial(2);
    }

    /// Also leaves a replacement and a trial of the present operator for the rollback.
    pub fn after_upgrade(&self, released_image: &str, present_image: &str) {
        let Self { test, upgraded, spared } = self;
        let rolled_back = submit_with_own_room(test, "rolled-back");
        assert_eq!(agent_images(spared), [released_image; 3]);
        self.delete_replica(spared);
        test.write("go-2", "");

        self.complete_replacement(upgraded, released_image);

        // The present operator's orders may mean nothing to the release's spare.
        running(test, spared, 4);
        spared.wait("a new spare", |status| status["attempt"] == 2 && status["spares"] == "1/1");
        assert_eq!(agent_images(spared), [present_image; 3]);
        finish(test, spared);
        spared.reaches("Succeeded");
        assert_eq!((spared.account(), starts(test, spared)), ((vec!["Deleted 1 free".into()], 0, 1), 4));

        assert_eq!(self.sweep_runs_trial(3)["best"]["value"], "2");
        self.begin_replacement(&rolled_back);
    }

    pub fn after_rollback(&self, present_image: &str) {
        self.test.write("go-1", "");
        self.test.write("go-4", "");
        self.complete_replacement(&self.test.job("rolled-back"), present_image);

        let status = self.sweep_when("its end", |status| status["completionTime"].is_string());
        let results =
            items(&status["trials"]).iter().map(|trial| [&trial["state"], &trial["value"]].map(text));
        assert_eq!(Vec::from_iter(results), ["3", "2", "1", "4"].map(|loss| ["Succeeded", loss]));
        assert_eq!(status["best"]["trial"], "sweep-3");
        assert_eq!(self.test.job("trials").notes(), ["start 3", "start 2", "start 1", "start 4"]);
    }

    /// Leaves the job with a replacement that has been made, and has no node.
    fn begin_replacement(&self, job: &Job) {
        running(self.test, job, 2);
        set_room(&job.name, false);
        self.delete_replica(job);
        job.says("cannot be scheduled");
    }

    fn complete_replacement(&self, job: &Job, image: &str) {
        set_room(&job.name, true);
        running(self.test, job, 4);
        finish(self.test, job);
        assert_eq!(job.reaches("Succeeded")["attempt"], 1);
        assert_eq!((job.account(), starts(self.test, job)), ((vec!["Deleted 1 free".into()], 0, 1), 4));
        assert_eq!(agent_images(job), [image; 2]);
    }

    fn delete_replica(&self, job: &Job) {
        self.test.kubectl(&["delete", "pod", name(job.pods().last().unwrap())]);
    }

    fn sweep_runs_trial(&self, number: usize) -> Value {
        self.test.job("trials").noted(number, "start");
        self.sweep_when("the trial", |status| status["trials"][number - 1]["state"] == "Running")
    }

    fn sweep_when(&self, what: &str, holds: impl Fn(&Value) -> bool) -> Value {
        let path =
            format!("/apis/muster.dev/v1alpha1/namespaces/{}/trainingsweeps/sweep", self.test.namespace);
        wait_for(what, || Some(cluster::get(&path)["status"].take()).filter(&holds))
    }
}

/// A gang whose pods get a node only while [`set_room`] allows it.
fn submit_with_own_room<'a>(test: &'a Test, job: &str) -> Job<'a> {
    set_room(job, true);
    let spec =
        format!("{{replicas: 2, podTemplate: {{spec: {{nodeSelector: {{room-for-{job}: 'true'}}}}}}}}");
    test.submit(gated(test, job, &spec))
}

fn set_room(job: &str, has_room: bool) {
    cluster::run(&["label", "all", &format!("room-for-{job}={has_room}")]);
}
