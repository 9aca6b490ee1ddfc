//! Measures muster beside its baselines, on the cluster's network. `docs/benchmarks.md` has the method.
//!
//! Arguments name the sections to run; with none, all do. `MUSTER_BENCH_ROUNDS` sets the rounds.

#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

mod agent;
mod cluster;
mod failover;
mod gang;
mod kept;
#[path = "../../src/protocol/keys.rs"]
mod keys;
mod large;
mod progress;
mod release;
mod report;
mod scale;
#[path = "../../src/sweep/search/mod.rs"]
#[allow(dead_code)]
mod search;
mod submit;
mod sweeps;

use cluster::Cluster;

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let named: Vec<_> = std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    let wanted = |section: &str| named.is_empty() || named.iter().any(|name| name == section);
    let rounds = std::env::var("MUSTER_BENCH_ROUNDS").map_or(3, |rounds| rounds.parse().unwrap());
    let cluster = Cluster::connect().await;

    if wanted("agent") {
        agent::alone(rounds);
        agent::watching();
        agent::in_numbers(2 * rounds + 1);
    }
    if wanted("start") {
        gang::start(&cluster, rounds).await;
    }
    if wanted("submit") {
        submit::measure(&cluster, 5 * rounds).await;
    }
    if wanted("search") {
        sweeps::search();
    }
    if wanted("early-stopping") {
        sweeps::early_stopping();
    }
    if wanted("recover") {
        gang::recover(&cluster, rounds).await;
    }
    if wanted("elastic") {
        gang::elastic(&cluster, 2 * rounds + 1).await;
    }
    if wanted("time-kept") {
        kept::five_faults(&cluster, rounds).await;
    }
    if wanted("unchanged") {
        kept::two_faults(&cluster, rounds).await;
    }
    if wanted("writes") {
        gang::writes(&cluster).await;
        gang::progress_writes(&cluster).await;
        for replicas in [4, 1000] {
            gang::replacement_writes(&cluster, replicas).await;
        }
    }
    if wanted("progress") {
        progress::measure(&cluster).await;
    }
    if wanted("create") {
        scale::create(&cluster, 1000, 2 * rounds - 1).await;
        scale::small_beside_large(&cluster, rounds).await;
    }
    if wanted("release") {
        release::compare(&cluster, 2 * rounds - 1).await;
    }
    if wanted("churn") {
        scale::churn(&cluster).await;
    }
    if wanted("create-large") {
        scale::create(&cluster, 10_000, rounds).await;
    }
    if wanted("large-jobs") {
        large::measure(&cluster, rounds).await;
    }
    if wanted("failover") {
        failover::measure(&cluster, rounds).await;
    }
    if wanted("dead-node") {
        gang::dead_node(&cluster, rounds).await;
    }
}
