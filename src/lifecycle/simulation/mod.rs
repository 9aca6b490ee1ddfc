//! Drives [`decide`](super::decide) against a model cluster, with every fault at once, from a seed.
//!
//! The pods run the agents' real leader and members, and their processes can outlive them. Two operators run side
//! by side on stale views, lose writes and crash. The one thing assumed of them is that a pass ends within its
//! second, as the Lease and the deadline on requests see to.

mod agents;
mod cluster;
mod faults;
mod node;
mod operator;
mod promises;
mod specs;

use std::collections::BTreeSet;

use fastrand::Rng;

use self::cluster::Cluster;
use self::operator::Operator;

/// A broken promise.
type Verdict = Result<(), String>;

const STORMY_PASSES: u32 = 30;
/// Longer than any timer of the cluster's, so nothing more will happen after this much quiet.
const QUIET_SECONDS: i64 = 400;
const CALM_SECONDS: i64 = 5000;

/// A rule to break on purpose, to show that the checks can fail.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Sabotage {
    AgentsOutwaitTheOperator,
    OperatorDoesNotAwaitADeadNode,
    OutlastsTheLeasesMargin,
    IgnoresIncarnations,
    ForgetsABegunGracePeriod,
    TrustsLabels,
    TrustsAnyExitZero,
    TrustsItsCache,
    OverwritesStatus,
    IgnoresReports,
    IgnoresALateSuccess,
    TakesAnyNewHashForAnEdit,
    CountsOnlyStartsThatItSaw,
    ObeysOnlyTheLabelsQueue,
    ForgetsItsLeaseInAResize,
}

fn simulate(cluster: &mut Cluster) -> Verdict {
    let mut operators = [Operator::default(), Operator::default()];
    for _ in 0..STORMY_PASSES {
        for _ in 0..[1, 1, 1, 1, 2, 4, 8, 30][cluster.rng.usize(..8)] {
            cluster.tick()?;
        }
        faults::strike(cluster);
        for operator in &mut operators {
            operator.decide(cluster);
        }
        while let Some(operator) =
            cluster.rng.choice(operators.iter_mut().filter(|operator| operator.is_busy()).collect::<Vec<_>>())
        {
            faults::edit(cluster);
            operator.write(cluster)?;
        }
    }

    cluster.calm_down();
    let [operator, _] = &mut operators;
    let (mut seen, mut changed) = (0, cluster.now);
    for _ in 0..CALM_SECONDS {
        cluster.tick()?;
        if cluster.now % 2 == 0 && operator.call_agents(cluster) {
            cluster.changes += 1;
        }
        if seen != cluster.changes {
            changed = cluster.now;
        }
        // An operator that nothing wakes sleeps on, so a timer that it forgot to set shows as a stuck job.
        if seen != cluster.changes || operator.wake.is_some_and(|wake| cluster.now >= wake) {
            seen = cluster.changes;
            operator.decide(cluster);
            while operator.is_busy() {
                operator.write(cluster)?;
            }
            promises::after_a_pass(cluster)?;
        }
        if cluster.now - changed > QUIET_SECONDS {
            return promises::at_rest(cluster);
        }
    }
    Err(format!("the job never came to rest: {}", cluster.job.status.message))
}

/// These reach races that the first thousand do not, for as long as the model draws its numbers as it does now.
const RARE_SEEDS: [u64; 10] = [6408, 10795, 13608, 15377, 17053, 20715, 39321, 50744, 73516, 77841];

/// Runs the seeds, and gives the phases, reasons, remedies and states that they reached.
fn explore(rare_seeds: &[u64], is_elastic: bool) -> BTreeSet<String> {
    let seeds = std::env::var("MUSTER_SEEDS").map_or(1000, |seeds| seeds.parse().unwrap());
    let mut reached = BTreeSet::new();
    for seed in (0..seeds).chain(rare_seeds.iter().copied()) {
        let mut cluster = Cluster::new(Rng::with_seed(seed), None, is_elastic);
        if let Err(broken) = simulate(&mut cluster) {
            panic!("seed {seed}: {broken}\n{}", cluster.story());
        }
        let status = &cluster.job.status;
        reached.extend(status.phase.map(|phase| format!("{phase:?}")));
        reached.extend(status.failures.iter().map(|failure| failure.reason.clone()));
        reached.extend(status.failures.iter().filter_map(|failure| failure.remedy.clone()));
        reached.extend(cluster.reached.iter().map(|state| state.to_string()));
    }
    reached
}

#[test]
fn every_promise_holds_through_resizes_and_spares() {
    let reached = explore(&[], true);
    let states = [promises::SPARE, promises::SPARE_LEADS, promises::MOVED, promises::GREW, promises::HALVED];
    for wanted in states.into_iter().chain(["Spare", "Shrink", "Succeeded"]) {
        assert!(reached.contains(wanted), "no seed reached: {wanted}");
    }
}

#[test]
fn every_promise_holds_under_any_faults() {
    let reached = explore(&RARE_SEEDS, false);
    // A model that never reached these would prove nothing about them.
    let phases = ["Succeeded", "Failed", "Suspended", "Starting"];
    let reasons = ["Error", "OutOfMemory", "Deleted", "Preempted", "Refused", "NodeLost", "QueueEvicted"];
    let states = [
        promises::VICTIM,
        promises::OUTLIVED_POD,
        promises::ORPHANS,
        promises::UNREADABLE,
        promises::REPLACED,
        promises::NEW_LEADER,
        promises::FENCED,
    ];
    for wanted in [&phases[..], &reasons, &states].concat() {
        assert!(reached.contains(wanted), "no seed reached: {wanted}");
    }
}

#[test]
fn it_catches_each_rule_that_is_broken() {
    for (sabotage, promise) in [
        (Sabotage::AgentsOutwaitTheOperator, "two gangs"),
        (Sabotage::OperatorDoesNotAwaitADeadNode, "two gangs"),
        (Sabotage::OutlastsTheLeasesMargin, "two starts"),
        (Sabotage::IgnoresIncarnations, "did not rise within an attempt"),
        (Sabotage::ForgetsABegunGracePeriod, "two gangs"),
        (Sabotage::TrustsLabels, "two gangs"),
        (Sabotage::TrustsAnyExitZero, "without the verdict"),
        (Sabotage::TrustsItsCache, "without a cause"),
        (Sabotage::OverwritesStatus, "left its end"),
        (Sabotage::IgnoresReports, "budget"),
        (Sabotage::IgnoresALateSuccess, "trained again"),
        (Sabotage::TakesAnyNewHashForAnEdit, "nobody asked for"),
        (Sabotage::CountsOnlyStartsThatItSaw, "MUSTER_RESTARTS"),
        (Sabotage::ObeysOnlyTheLabelsQueue, "eviction was ignored"),
        (Sabotage::ForgetsItsLeaseInAResize, "two halves"),
    ] {
        let is_elastic = sabotage == Sabotage::ForgetsItsLeaseInAResize;
        let breaks = |seed| {
            simulate(&mut Cluster::new(Rng::with_seed(seed), Some(sabotage), is_elastic))
                .is_err_and(|broken| broken.contains(promise))
        };
        let caught = (0..3000).position(breaks);
        println!("{sabotage:?}: {caught:?}");
        assert!(caught.is_some(), "{sabotage:?} went unnoticed");
    }
}
