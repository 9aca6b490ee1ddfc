//! Large, slow and panicking jobs beside ordinary ones.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, mpsc};

use super::*;

/// Changes that make a job, and each of its pods, this large.
fn padded(bytes: usize, replicas: u32) -> Value {
    let template = json!({"metadata": {"annotations": {"padding": "x".repeat(bytes)}}});
    json!({"spec": {"replicas": replicas, "podTemplate": template}})
}

#[tokio::test(start_paused = true)]
async fn a_panic_while_planning_fails_that_job_alone() {
    let cluster = Cluster::planning_with(Arc::new(|job, run, size| {
        assert_ne!(job.name(), "bad", "a bug in planning");
        job.plan(run, size, &Site::default())
    }));
    cluster.submit("bad", json!({}));
    cluster.submit("good", json!({}));

    cluster.reaches("bad", "Failed").await;
    assert!(cluster.status("bad")["conditions"].to_string().contains("InvalidSpec"));
    cluster.runs("good", 1).await;
}

#[tokio::test(start_paused = true)]
async fn a_small_job_starts_while_many_large_ones_are_being_planned() {
    let (release, released) = mpsc::channel::<()>();
    let (released, planned) = (Mutex::new(released), Arc::new(AtomicUsize::new(0)));
    let count = planned.clone();
    let cluster = Cluster::planning_with(Arc::new(move |job, run, size| {
        if job.name() != "small" && count.load(Ordering::Relaxed) == 0 {
            // The limit only keeps a failing test from hanging.
            let _ = released.lock().unwrap().recv_timeout(Duration::from_secs(30));
            count.fetch_add(1, Ordering::Relaxed);
        }
        job.plan(run, size, &Site::default())
    }));
    // More than are reconciled at once, and large for their many maps.
    for index in 0..70 {
        cluster.submit(
            &format!("large{index}"),
            json!({"spec": {"hyperparameters": {"a": vec![json!({}); 1000]}}}),
        );
    }
    cluster.submit("small", json!({}));

    cluster.until("the small job's pod", || cluster.pods("small").len() == 1).await;
    assert_eq!(planned.load(Ordering::Relaxed), 0);
    drop(release);
}

#[tokio::test(start_paused = true)]
async fn a_large_job_is_planned_once_until_it_is_edited() {
    let plans = Arc::new(AtomicUsize::new(0));
    let count = plans.clone();
    let cluster = Cluster::planning_with(Arc::new(move |job, run, size| {
        count.fetch_add(1, Ordering::Relaxed);
        job.plan(run, size, &Site::default())
    }));
    cluster.submit("a", padded(100_000, 2));
    cluster.runs("a", 2).await;
    pass(3600).await;
    assert_eq!(plans.load(Ordering::Relaxed), 1);

    cluster.patch(JOBS, "a", json!({"spec": {"failurePolicy": {"maxRestarts": 77}}}));
    let amended = |call: &Call| {
        call.is("patch", "pods") && call.body["metadata"]["annotations"].to_string().contains("77")
    };
    cluster.until("the new policy", || cluster.count(amended) == 2).await;
    cluster.patch(JOBS, "a", json!({"metadata": {"labels": {"team": "t"}}}));
    pass(60).await;
    assert_eq!(plans.load(Ordering::Relaxed), 3);
}

#[tokio::test(start_paused = true)]
async fn few_large_pods_are_in_flight_at_once_and_many_small_ones() {
    for (bytes, expected) in [(0, 32), (300_000, 1)] {
        let (cluster, mut creates) = (Cluster::start(), 0);
        cluster.server.inject(move |call| {
            creates += usize::from(call.is("create", "pods"));
            (call.is("create", "pods") && creates > 16).then_some(Fault::Hang)
        });
        cluster.submit("a", padded(bytes, 60));
        pass(5).await;
        assert_eq!(cluster.count(|call| call.is("create", "pods") && call.code == 0), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_large_gang_makes_way_for_another_large_job_and_then_goes_on() {
    let cluster = Cluster::start();
    // Counted as maps, these braces make each job fill its lane.
    let heavy = |bytes: usize, replicas| {
        let mut job = padded(bytes, replicas);
        job["spec"]["podTemplate"]["metadata"]["annotations"]["braces"] = json!("{".repeat(6000));
        job
    };
    cluster.submit("a", heavy(1 << 20, 10));
    cluster.until("its first pod", || !cluster.pods("a").is_empty()).await;
    cluster.submit("b", heavy(0, 1));

    cluster.until("the other job's pod", || cluster.pods("b").len() == 1).await;
    assert!(cluster.pods("a").len() < 10);
    cluster.until("the whole gang", || cluster.pods("a").len() == 10).await;
}

#[tokio::test(start_paused = true)]
async fn a_new_job_starts_while_the_stored_ones_are_still_being_listed() {
    let cluster = Cluster::start();
    let lists_all = |call: &Call| call.is("list", JOBS) && !call.query.contains("labelSelector=muster");
    cluster.server.inject(move |call| lists_all(call).then_some(Fault::Hang));
    pass(1).await;
    assert_eq!(cluster.count(|call| call.is("list", JOBS) && call.code == 0), 1);

    cluster.submit("new", json!({}));
    pass(1).await;
    assert_eq!(cluster.pods("new").len(), 1);
}
