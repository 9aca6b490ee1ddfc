//! Runs the [driver](super::driver) against a model cluster, with every fault at once, from a seed.
//!
//! The pods run the agents' real leader and members, and their processes can outlive them. Two operators run side
//! by side on stale views, lose writes and crash. The one thing assumed of them is that a pass ends within its
//! second, as the Lease and the deadline on requests see to.

mod agents;
mod cache;
mod cluster;
mod faults;
mod node;
mod operator;
mod promises;
mod scenarios;
mod specs;

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;

use fastrand::Rng;

use self::cluster::Cluster;
use self::operator::{Operator, Shared};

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
    TakesAnySize,
    IgnoresRules,
}

fn simulate(cluster: &Shared<Cluster>) -> Verdict {
    let mut operators = [Operator::default(), Operator::default()];
    for _ in 0..STORMY_PASSES {
        let seconds = [1, 1, 1, 1, 2, 4, 8, 30][cluster.borrow_mut().rng.usize(..8)];
        (0..seconds).try_for_each(|_| cluster.borrow_mut().tick())?;
        faults::strike(&mut cluster.borrow_mut());
        operators.iter_mut().try_for_each(|operator| operator.begin(cluster))?;
        loop {
            let busy = Vec::from_iter(operators.iter_mut().filter(|operator| operator.is_busy()));
            let Some(operator) = cluster.borrow_mut().rng.choice(busy) else { break };
            faults::edit(&mut cluster.borrow_mut());
            operator.write()?;
        }
    }
    cluster.borrow_mut().calm_down();
    let [operator, _] = &mut operators;
    come_to_rest(cluster, operator)
}

/// One second with one operator, which is woken by changes and by its own timer. `seen` is its count of changes.
fn calm_second(shared: &Shared<Cluster>, operator: &mut Operator, seen: &mut usize) -> Verdict {
    {
        let cluster = &mut *shared.borrow_mut();
        cluster.tick()?;
        if cluster.now % 2 == 0 && operator.cache.borrow_mut().call_agents(cluster) {
            cluster.changes += 1;
        }
        // An operator that nothing wakes sleeps on, so a timer that it forgot to set shows as a stuck job.
        if std::mem::replace(seen, cluster.changes) == cluster.changes
            && operator.wake.is_none_or(|wake| cluster.now < wake)
        {
            return Ok(());
        }
    }
    operator.begin(shared)?;
    while operator.is_busy() {
        operator.write()?;
    }
    promises::after_a_pass(&shared.borrow())
}

fn come_to_rest(cluster: &Shared<Cluster>, operator: &mut Operator) -> Verdict {
    let (mut seen, mut quiet) = (0, 0);
    for _ in 0..CALM_SECONDS {
        let before = seen;
        calm_second(cluster, operator, &mut seen)?;
        quiet = if seen == before { quiet + 1 } else { 0 };
        if quiet > QUIET_SECONDS {
            return promises::at_rest(&cluster.borrow());
        }
    }
    Err(format!("the job never came to rest: {}", cluster.borrow().job.status.message))
}

fn seeded(seed: u64, sabotage: Option<Sabotage>, is_elastic: bool) -> Shared<Cluster> {
    Rc::new(RefCell::new(Cluster::stormy(Rng::with_seed(seed), sabotage, is_elastic)))
}

/// Runs the seeds, and gives the phases, reasons, remedies and states that they reached.
fn explore(is_elastic: bool) -> BTreeSet<String> {
    let seeds = std::env::var("MUSTER_SEEDS").map_or(1000, |seeds| seeds.parse().unwrap());
    let (mut reached, mut broken) = (BTreeSet::new(), Vec::new());
    for seed in 0..seeds {
        let cluster = seeded(seed, None, is_elastic);
        let (verdict, cluster) = (simulate(&cluster), cluster.borrow());
        broken.extend(verdict.err().map(|promise| format!("seed {seed}: {promise}\n{}", cluster.story())));
        let status = &cluster.job.status;
        reached.extend(status.phase.map(|phase| format!("{phase:?}")));
        reached.extend(status.failures.iter().map(|failure| failure.reason.clone()));
        reached.extend(status.failures.iter().filter_map(|failure| failure.remedy.clone()));
        reached.extend(status.failures.iter().filter_map(|failure| failure.concern.clone()));
        reached.extend(cluster.reached.iter().map(|state| state.to_string()));
    }
    assert!(
        broken.is_empty(),
        "{} seeds failed\n{}",
        broken.len(),
        broken[..broken.len().min(10)].join("\n")
    );
    reached
}

#[test]
fn every_promise_holds_through_resizes_and_spares() {
    let reached = explore(true);
    let states = [promises::SPARE, promises::SPARE_LEADS, promises::MOVED, promises::GREW, promises::HALVED];
    for wanted in states.into_iter().chain(["Spare", "Shrink", "Succeeded"]) {
        assert!(reached.contains(wanted), "no seed reached: {wanted}");
    }
}

#[test]
fn every_promise_holds_under_any_faults() {
    let reached = explore(false);
    // A model that never reached these would prove nothing about them.
    let phases = ["Succeeded", "Failed", "Suspended", "Starting"];
    let reasons = ["Error", "OutOfMemory", "Deleted", "Preempted", "Refused", "NodeLost", "QueueEvicted"];
    let concerns = ["Hung", "Diverged", "Idle", "HardwareError", "Suspend"];
    let states = [
        promises::VICTIM,
        promises::OUTLIVED_POD,
        promises::ORPHANS,
        promises::UNREADABLE,
        promises::REPLACED,
        promises::NEW_LEADER,
        promises::FENCED,
        promises::REFUSED,
    ];
    for wanted in [&phases[..], &reasons, &concerns, &states].concat() {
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
        (Sabotage::TakesAnySize, "has no plan"),
        (Sabotage::IgnoresRules, "ran on after its verdict"),
    ] {
        let is_elastic = matches!(sabotage, Sabotage::ForgetsItsLeaseInAResize | Sabotage::TakesAnySize);
        let breaks = |seed| {
            simulate(&seeded(seed, Some(sabotage), is_elastic)).is_err_and(|broken| broken.contains(promise))
        };
        let caught = (0..3000).position(breaks);
        println!("{sabotage:?}: {caught:?}");
        assert!(caught.is_some(), "{sabotage:?} went unnoticed");
    }
}
