//! What an admin sees of the operator: its metrics and its requests.

use crate::gated::{gated, running, signal};
use crate::release::{leader, metric};
use crate::support::cluster::{self, OPERATOR_USER};
use crate::support::{Manifest, Test, wait_until};

#[test]
fn metrics_follow_a_job() {
    let test = Test::start();
    let leader = leader();
    let read = |series: &str| metric(&leader, series).unwrap_or_default();
    let counters = [
        r#"muster_restarts_total{reason="Error",charged="true"}"#,
        "muster_start_duration_seconds_count",
        "muster_recovery_duration_seconds_count",
        "muster_reconcile_duration_seconds_count",
    ];
    let before = counters.map(read);

    let job = test.submit(gated(
        &test,
        "watched",
        "{accelerator: {type: GPU, count: 7}, launcher: {type: PerPod}}",
    ));
    running(&test, &job, 1);
    signal(&test, &job, "exit.0", "1");
    running(&test, &job, 2);

    // Other tests' jobs count too.
    for (series, before) in counters.into_iter().zip(before) {
        wait_until(series, || read(series) > before);
    }
    wait_until("the job", || read(r#"muster_jobs{phase="Running"}"#) >= 1.0);
    wait_until("its devices", || read(r#"muster_devices{type="GPU"}"#) >= 7.0);
    wait_until("its remedy", || read(r#"muster_remedies_total{remedy="InPlace"}"#) >= 1.0);
    assert!(metric(&leader, "muster_reconcile_errors_total").is_some());
}

/// So its memory does not depend on what else is in the cluster.
#[test]
fn the_operator_lists_and_watches_only_what_is_its_own() {
    let test = Test::start();
    test.submit(Manifest::new("any", "{command: ['true'], replicas: 2}")).succeeds();

    let listings = cluster::run(&["listings", OPERATOR_USER]);

    assert!(listings.lines().any(|url| url.contains("/pods?") && url.contains("watch=true")), "{listings}");
    for url in listings.lines() {
        let (path, query) = url.split_once('?').unwrap();
        let own = query.replace("%2F", "/").contains("labelSelector=muster.dev/job");
        // No selector finds the default PriorityClass. It is looked for a page at a time, and the rest are not kept.
        let is_search =
            path.ends_with("/priorityclasses") && query.contains("limit=") && !query.contains("watch");
        // Of a node, only a taint that says that it is going is kept.
        assert!(
            path.starts_with("/apis/muster.dev/") || path == "/api/v1/nodes" || own || is_search,
            "{url}"
        );
    }
}
