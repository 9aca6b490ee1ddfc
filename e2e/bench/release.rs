//! The present image beside the last release's, in turns on one cluster.

use crate::cluster::{Cluster, ROOT, control, pause, run, settle};
use crate::gang::{Gang, System};
use crate::report::{figure, megabytes, ratio};
use crate::scale::{jobs, round};

/// A measure's name, its unit and its value.
type Figure = (&'static str, &'static str, f64);

async fn install(cluster: &Cluster, chart: &str, values: &str) {
    let helm = "exec helm upgrade muster --namespace muster-system --reset-values --force-conflicts --wait --values -";
    run("e2e/cluster", &Vec::from_iter(helm.split_whitespace().chain([chart])), values);
    cluster.restart_operator().await;
}

async fn measure(cluster: &Cluster) -> Vec<Figure> {
    let idle = megabytes(cluster.operator().await, "VmRSS");
    let large = round(cluster, 1, &jobs(1, 1000), 1000).await;
    let small = round(cluster, 1, &jobs(250, 4), 1000).await;

    // Much depends on where the kubelet is in its one-second cycle.
    pause(fastrand::f64()).await;
    let gang = Gang::apply(cluster, System::Muster(None)).await;
    let (start, crash, deletion) = (gang.start().await, gang.crash().await, gang.delete_a_pod().await);
    cluster.clear(&gang.namespace).await;
    settle();
    vec![
        ("The API server's CPU time for each of 250 jobs of 4 pods", "ms", small.whole_cost * 1000.0 / 250.0),
        ("Creating 250 x 4 pods", "s", small.seconds),
        ("Creating 1 x 1000 pods", "s", large.seconds),
        ("Apply until 4 ranks have met", "s", start),
        ("A crash until all have met again", "s", crash),
        ("A pod's deletion until all have met again", "s", deletion),
        ("Operator's memory, idle", "MB", idle),
        ("Operator's memory, with 250 x 4 pods", "MB", small.memory),
    ]
}

pub async fn compare(cluster: &Cluster, rounds: usize) {
    let commit = include_str!("../../releases.txt").lines().last().unwrap();
    let folder = run("e2e/release", &[commit, "release"], "").trim().to_owned();
    control(&["load", &format!("{folder}/image.tar")]);
    let (mut released, mut present) = (Vec::new(), Vec::new());
    for _ in 0..rounds {
        install(cluster, &format!("{folder}/chart"), &format!("image: {{tag: '{commit}'}}")).await;
        released.push(measure(cluster).await);
        install(cluster, &format!("{ROOT}/charts/muster"), "{}").await;
        present.push(measure(cluster).await);
    }
    for (index, (name, unit, _)) in present[0].iter().enumerate() {
        let [released, present] =
            [&released, &present].map(|rounds| Vec::from_iter(rounds.iter().map(|figures| figures[index].2)));
        figure(&format!("{name}: the release"), &released, unit);
        figure(&format!("{name}: now"), &present, unit);
        ratio("now over the release", &present, &released);
    }
}
