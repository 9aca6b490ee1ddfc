//! Drives [`decide`](super::decide) against a model cluster, with every fault at once, from a seed.
//!
//! Two operators run side by side on stale views, lose writes and crash. The one thing assumed of them is
//! that a pass ends within its tick, as the lease and the deadline on requests see to.

mod cluster;
mod kubelet;
mod operator;

use std::sync::LazyLock;

use fastrand::Rng;

use self::cluster::Cluster;
use self::operator::{Operator, Sabotage};
use crate::api::Phase;
use crate::plan::Plan;
use crate::plan::fixtures::planned;

/// A broken promise.
type Verdict = Result<(), String>;

const STORMY_TICKS: u32 = 25;
const CALM_TICKS: u32 = 120;

static PLANS: LazyLock<[Plan; 4]> = LazyLock::new(|| {
    let queued = "scheduling: {gang: Volcano}";
    [
        "replicas: 1",
        "replicas: 3",
        "replicas: 2, failurePolicy: {restartStrategy: Recreate}",
        "replicas: 2, launcher: {agent: false}",
    ]
    .map(|spec| planned(&format!("{spec}, {queued}")))
});

fn simulate(seed: u64, sabotage: Option<Sabotage>) -> Result<Cluster, String> {
    let rng = &mut Rng::with_seed(seed);
    let mut cluster = Cluster::new(&PLANS[rng.usize(..PLANS.len())], rng);
    let mut operators = [Operator::new(sabotage), Operator::new(sabotage)];

    for _ in 0..STORMY_TICKS {
        cluster.tick([1, 1, 2, 4, 30][rng.usize(..5)], true, rng)?;
        for operator in &mut operators {
            operator.plan_pass(&cluster, rng.usize(..6));
        }
        while let Some(operator) =
            rng.choice(operators.iter_mut().filter(|operator| operator.is_busy()).collect::<Vec<_>>())
        {
            cluster.meddle(rng);
            operator.write(&mut cluster, Some(rng))?;
        }
    }

    cluster.calm_down();
    let [operator, _] = &mut operators;
    let mut quiet_passes = 0;
    for _ in 0..CALM_TICKS {
        // An operator that nothing wakes sleeps on, so a timer that it forgot to set shows as a stuck job.
        let idle = operator.wake.filter(|_| cluster.is_still()).map(|wake| wake - cluster.now);
        cluster.tick(idle.unwrap_or(1).max(1), false, rng)?;
        let before = cluster.writes;
        operator.plan_pass(&cluster, 0);
        while operator.is_busy() {
            operator.write(&mut cluster, None)?;
        }
        quiet_passes = if cluster.writes == before && cluster.is_still() && operator.wake.is_none() {
            quiet_passes + 1
        } else {
            0
        };
        if quiet_passes == 2 {
            return cluster.check_at_rest().map(|()| cluster);
        }
    }
    Err(format!("the job never came to rest: {}", cluster.job.status.message))
}

#[test]
fn every_promise_holds_under_any_faults() {
    let seeds = std::env::var("MUSTER_SEEDS").map_or(2000, |seeds| seeds.parse().unwrap());
    let ends: Vec<_> = (0..seeds)
        .map(|seed| {
            simulate(seed, None).unwrap_or_else(|broken| panic!("seed {seed}: {broken}")).job.status.phase
        })
        .collect();
    // A model that never reached these would prove nothing about them.
    for phase in [Phase::Succeeded, Phase::Failed, Phase::Suspended, Phase::Starting] {
        assert!(ends.contains(&Some(phase)), "no run ended as {phase:?}");
    }
}

#[test]
fn it_catches_an_operator_that_breaks_a_rule() {
    for (sabotage, promise) in [
        (Sabotage::IgnoresTerminatingPods, "two gangs"),
        (Sabotage::TrustsAnyExitZero, "without the verdict"),
        (Sabotage::TrustsItsCache, "without a cause"),
        (Sabotage::OverwritesStatus, "left its end"),
        (Sabotage::IgnoresReports, "budget"),
    ] {
        let caught = (0..2000)
            .any(|seed| simulate(seed, Some(sabotage)).is_err_and(|broken| broken.contains(promise)));
        assert!(caught, "{sabotage:?} went unnoticed");
    }
}
