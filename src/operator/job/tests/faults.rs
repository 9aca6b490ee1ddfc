//! Crashes of the operator, and an API server that refuses.

use std::sync::Mutex;

use tokio::sync::Notify;

use super::*;

/// A gang that has a pod replaced, then ends its first attempt, and succeeds in its second.
async fn fail_then_succeed(cluster: &Cluster) {
    cluster.submit("a", json!({"spec": {"replicas": 2, "failurePolicy": {"maxRestarts": 2}}}));
    let lost = cluster.runs("a", 2).await.remove(0);
    cluster.exit(&lost, 137);
    cluster.until("its deletion", || !cluster.pods("a").contains(&lost)).await;
    let first = cluster.runs("a", 2).await;
    cluster.exit(&first[0], 1);
    cluster.until("the peer's deletion", || cluster.is_deleted(&first[1])).await;
    pass(10).await;
    assert_eq!(cluster.pods("a"), first[1..], "a second gang was made beside the first");
    cluster.exit(&first[1], 143);
    cluster.runs("a", 2).await.iter().for_each(|pod| cluster.exit(pod, 0));
    cluster.reaches("a", "Succeeded").await;
    pass(60).await;
}

/// The verdict, and every object that was ever created or deleted. Events may be lost, and are left out.
fn outcome(cluster: &Cluster) -> (Value, Vec<String>) {
    let status = cluster.status("a");
    let verdict = ["phase", "run", "attempt", "restarts", "disruptions"].map(|field| status[field].clone());
    let server = cluster.server.state();
    let done = server.calls.iter().filter(|call| call.code == 200 && call.resource != "events");
    let done = done.filter(|call| ["create", "delete"].contains(&call.verb));
    let mut done: Vec<_> =
        done.map(|call| format!("{} {} {}", call.verb, call.resource, call.name)).collect();
    done.sort();
    (json!([verdict, status["progress"]["held"]]), done)
}

async fn undisturbed() -> Cluster {
    let cluster = Cluster::start();
    fail_then_succeed(&cluster).await;
    assert_eq!(outcome(&cluster).0, json!([["Succeeded", 1, 2, 2, 0], null]));
    cluster
}

#[tokio::test(start_paused = true)]
async fn a_crash_after_any_write_changes_nothing() {
    let expected = undisturbed().await;
    for last_write in 1..=expected.count(Call::is_write) {
        let mut cluster = Cluster::start();
        let (crash, mut writes) = (Arc::new(Notify::new()), 0);
        let crashed = crash.clone();
        cluster.server.inject(move |call| {
            writes += usize::from(call.is_write());
            if !call.is_write() || writes != last_write {
                return None;
            }
            crash.notify_one();
            Some(Fault::LoseAnswer)
        });
        let mut supervisor = Cluster {
            operator: cluster.operator.take(),
            server: cluster.server.clone(),
            plan: cluster.plan.clone(),
        };
        let restart = async {
            crashed.notified().await;
            supervisor.restart_operator();
            std::future::pending().await
        };
        tokio::select! {
            () = fail_then_succeed(&cluster) => {}
            () = restart => {}
        }
        supervisor.stop_operator();
        assert_eq!(outcome(&cluster), outcome(&expected), "after write {last_write}");
    }
}

#[tokio::test(start_paused = true)]
async fn passing_refusals_and_lost_answers_change_nothing() {
    let expected = outcome(&undisturbed().await);
    let faults = [
        || Fault::Refuse(429, "TooManyRequests"),
        || Fault::Refuse(500, "InternalError"),
        || Fault::LoseAnswer,
    ];
    for (index, fault) in faults.into_iter().enumerate() {
        let (cluster, mut random) = (Cluster::start(), fastrand::Rng::with_seed(1));
        cluster.server.inject(move |call| (call.is_write() && random.u8(..7) == 0).then(fault));
        fail_then_succeed(&cluster).await;
        assert_eq!(outcome(&cluster), expected, "fault {index}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_status_decided_on_a_stale_job_is_not_saved_or_acted_on() {
    let server = Arc::new(Mutex::new(None::<ApiServer>));
    let editor = server.clone();
    // The user suspends the job while the operator is planning it.
    let cluster = Cluster::planning_with(Arc::new(move |job, run, size| {
        if let Some(server) = editor.lock().unwrap().take() {
            server.state().patch(JOBS, "a", &json!({"spec": {"suspend": true}})).unwrap();
        }
        job.plan(run, size, &Site::default())
    }));
    *server.lock().unwrap() = Some(cluster.server.clone());
    cluster.submit("a", json!({}));

    cluster.reaches("a", "Suspended").await;
    pass(60).await;
    assert_eq!(cluster.count(|call| call.code == 409), 1);
    assert_eq!(cluster.count(|call| call.is("create", "pods")), 0);
}

#[tokio::test(start_paused = true)]
async fn a_gang_that_a_quota_cuts_short_gives_its_pods_back_and_starts_later() {
    let cluster = Cluster::start();
    cluster.server.inject(|call| {
        let beyond_quota = call.is("create", "pods") && !call.name.starts_with("a-0-");
        beyond_quota.then_some(Fault::Refuse(403, "exceeded quota"))
    });
    cluster.submit("a", json!({"spec": {"replicas": 50}}));

    cluster.until("the pod given back", || cluster.count(|call| call.is("delete", "pods")) == 1).await;
    assert!(cluster.status("a")["message"].as_str().unwrap().contains("exceeded quota"));
    assert!(cluster.count(|call| call.code == 403) <= 3);

    cluster.server.inject(|_| None);
    cluster.runs("a", 50).await;
    assert_eq!(cluster.status("a")["restarts"], 0);
}

#[tokio::test(start_paused = true)]
async fn a_name_from_the_user_stays_within_its_segment_of_the_path() {
    let cluster = Cluster::start();
    let classes = ["../pods", "a?watch=true", "a/b"];
    for (index, class) in classes.into_iter().enumerate() {
        let spec = json!({"podTemplate": {"spec": {"priorityClassName": class}}});
        cluster.submit(
            &format!("j{index}"),
            json!({"metadata": {"labels": {"kueue.x-k8s.io/queue-name": "q"}}, "spec": spec}),
        );
    }
    pass(2).await;

    for job in cluster.names(JOBS) {
        assert!(cluster.status(&job)["message"].as_str().unwrap().contains("PriorityClass"), "{job}");
    }
    let strays = |call: &Call| {
        call.resource == "priorityclasses" && !(call.verb == "get" && call.name.starts_with("a%3F"))
    };
    assert_eq!(cluster.count(strays), 0);
}

#[tokio::test(start_paused = true)]
async fn a_retry_after_header_is_obeyed_by_writes_and_by_watches() {
    for verb in ["create", "watch"] {
        let cluster = Cluster::start();
        let mut first = Some(Fault::Throttle);
        cluster.server.inject(move |call| first.take_if(|_| call.is(verb, "pods")));
        cluster.submit("a", json!({}));
        let requests = || cluster.count(|call| call.is(verb, "pods"));
        cluster.until("the request", || requests() == 1).await;
        pass(crate::operator::fake::RETRY_AFTER_SECONDS - 1).await;
        assert_eq!(requests(), 1, "{verb}");
        cluster.runs("a", 1).await;
    }
}
