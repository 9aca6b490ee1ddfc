//! Jobs that the last release started, under the present operator.

mod midway;

use serde_json::Value;

use self::midway::Midway;
use crate::gated::{fingerprint, finish, gated, running, signal, starts};
use crate::kueue::{Kueue, queued};
use crate::release::{self, chart};
use crate::support::{Job, Manifest, Test, cluster, name, text, wait_until};
use crate::third_party;

/// The fields of a failure that every release's CRD shows.
const FAILURE_FIELDS: [&str; 8] =
    ["reason", "replica", "rank", "pod", "exitCode", "charged", "time", "message"];

#[test]
fn the_jobs_of_the_last_release_outlive_an_upgrade_and_a_rollback() {
    let commit = include_str!("../../../releases.txt").lines().last().unwrap();
    let mut test = Test::alone();
    third_party::install(&test);
    let folder = cluster::script("release", &[commit], "").unwrap_or_else(|error| panic!("{error}"));
    let folder = folder.trim();
    cluster::run(&["load", &format!("{folder}/image.tar")]);
    let (released_chart, released_values) =
        (format!("{folder}/chart"), format!("image: {{tag: '{commit}'}}"));
    release::upgrade(&mut test, &released_chart, &released_values);
    // A quota would not hold a gang half made: the operator gives up the rest of a gang that one refuses.
    let webhook =
        test.fail_requests("CREATE", "pods", "{muster.dev/job: half-made, muster.dev/replica: '1'}");
    let probe =
        "run probe --image=any --dry-run=server --labels=muster.dev/job=half-made,muster.dev/replica=1";
    wait_until("the webhook", || test.try_kubectl(&probe.split(' ').collect::<Vec<_>>(), "").is_err());
    let released_image = format!("muster:{commit}");

    let submit = |name, spec| test.submit(gated(&test, name, spec).with("replicas: 2").across_nodes());
    let [crashing, losing, suspended, succeeded, half_made] =
        ["crashing", "losing", "suspended", "succeeded", "half-made"].map(|name| submit(name, "{}"));
    let failed = submit("failed", "failurePolicy: {maxRestarts: 0}");
    let waiting = test.submit(queued(gated(&test, "queued", "{}")));
    let kueue = Kueue(&test, "queued");
    let midway = Midway::submit(&test);
    for job in [&crashing, &losing, &suspended, &succeeded, &failed] {
        running(&test, job, 2);
    }
    signal(&test, &losing, "exit.1", "1");
    signal(&test, &failed, "exit.1", "1");
    suspended.patch("spec: {suspend: true}");
    finish(&test, &succeeded);
    losing.wait("its restart", |status| status["restarts"] == 1);
    running(&test, &losing, 4);
    wait_until("the suspended pods to go", || suspended.pods().is_empty());
    succeeded.succeeds();
    failed.reaches("Failed");
    failed.lets_go();
    half_made.says("webhook");
    assert_eq!(agent_images(&half_made), [&*released_image]);
    midway.before_upgrade();
    let state = || {
        let jobs = [&crashing, &losing, &suspended, &succeeded, &failed, &waiting].map(|job| {
            let mut status = job.status();
            for failure in status["failures"].as_array_mut().into_iter().flatten() {
                failure.as_object_mut().unwrap().retain(|field, _| FAILURE_FIELDS.contains(&&**field));
            }
            let verdict = ["phase", "failures", "specHash", "startTime", "completionTime"];
            (fingerprint(&test, job), verdict.map(|field| status[field].clone()))
        });
        (jobs, kueue.workload()["metadata"]["uid"].clone())
    };
    let before = state();

    release::replace_operator(&chart(), "{}");

    // Once a later job has ended, the operator has had its look at the others.
    let spec = "{command: [sh, -c, 'echo bad batch; exit 7'], failurePolicy: {maxRestarts: 0}}";
    let later = test.submit(Manifest::new("later", spec));
    later.reaches("Failed");
    assert_eq!(state(), before);
    let present_image = agent_images(&later).remove(0);
    assert_ne!(present_image, released_image);

    let newer = submit("newer", "{}");
    test.kubectl(&["delete", &webhook]);
    signal(&test, &crashing, "exit.1", "1");
    test.kubectl(&["delete", "pod", "--wait=false", name(&losing.pods()[1])]);
    suspended.patch("spec: {suspend: false}");
    kueue.admit(None);
    midway.after_upgrade(&released_image, &present_image);
    for (job, ranks) in [(&crashing, 4), (&losing, 6), (&suspended, 4), (&waiting, 1), (&half_made, 2)] {
        running(&test, job, ranks);
        finish(&test, job);
        job.reaches("Succeeded");
        job.lets_go();
        assert_eq!(starts(&test, job), ranks);
    }
    assert_eq!(crashing.account(), (vec!["Error 1 charged".into()], 1, 0));
    assert_eq!(agent_images(&crashing), [&*released_image; 2]);
    assert_eq!(losing.account(), (vec!["Error 1 charged".into(), "Deleted 1 free".into()], 1, 1));
    assert_eq!(agent_images(&losing), [&*present_image; 2]);
    assert_eq!([suspended.account(), waiting.account()], [(vec![], 0, 0), (vec![], 0, 0)]);
    assert_eq!(half_made.status()["restarts"], 0);
    assert_eq!(agent_images(&half_made), [&*present_image; 2], "a gang must not mix agent versions");

    let released_cli = |arguments: &str| {
        let program = format!("{folder}/bin/muster");
        let words = ["exec", &program, "-n", &test.namespace].into_iter().chain(arguments.split(' '));
        cluster::script("cluster", &words.collect::<Vec<_>>(), "")
    };
    for (arguments, words) in [
        ("status losing", "Deleted"),
        ("status later", "bad batch"),
        ("logs losing", "rank 1 exits 0"),
        ("logs later --failed", "bad batch"),
    ] {
        let output = released_cli(arguments).unwrap();
        assert!(output.contains(words), "{arguments}: {output}");
    }
    released_cli("wait losing").unwrap();
    assert!(released_cli("wait later").unwrap_err().contains("bad batch"));

    // After a rollback, the released operator reads the present statuses and the present agent's reports.
    running(&test, &newer, 2);
    let before = state();
    release::replace_operator(&released_chart, &released_values);
    signal(&test, &newer, "exit.1", "1");
    midway.after_rollback(&present_image);
    running(&test, &newer, 4);
    newer.wait("its restart", |status| status["restarts"] == 1);
    finish(&test, &newer);
    assert_eq!(newer.reaches("Succeeded")["attempt"], 1);
    assert_eq!(newer.account(), (vec!["Error 1 charged".into()], 1, 0));
    assert_eq!(state(), before);
}

/// The image that each pod of the current attempt took its agent from.
fn agent_images(job: &Job) -> Vec<String> {
    let attempt = job.status()["attempt"].to_string();
    let is_current = |pod: &&Value| pod["metadata"]["labels"]["muster.dev/attempt"] == *attempt;
    job.pods()
        .iter()
        .filter(is_current)
        .map(|pod| text(&pod["spec"]["initContainers"][0]["image"]).into())
        .collect()
}
