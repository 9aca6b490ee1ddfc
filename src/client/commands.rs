//! The command lines that a job's processes are started with.

use anyhow::Result;

use crate::plan::Plan;
use crate::protocol::{Facts, Launch, StartMode};
use crate::terminal_text::command_line;

/// Rank 0's command line, or else that of the program that starts the ranks.
pub fn of_rank_zero(plan: &Plan) -> Option<String> {
    let drivers = usize::from(plan.work.ranks.is_some());
    command_lines(plan).nth(drivers)?.ok().map(|(_, line)| line)
}

/// Who runs what: the driver first if there is one, then the ranks or the replicas.
pub fn command_lines(plan: &Plan) -> impl Iterator<Item = Result<(String, String)>> {
    let (work, layout) = (&plan.work, plan.layout());
    let facts = Facts::new(plan.identity.hosts(plan.replicas), &[]);
    let for_rank = move |rank: u32, launch| {
        (format!("rank {rank}"), launch, layout.replica_of(rank), layout.local_rank_of(rank))
    };
    let started = match work.start {
        StartMode::EachSlot => plan.processes,
        StartMode::EachReplica => plan.replicas,
        StartMode::Leader => 1,
    };
    let own = (0..started).map(move |index| match work.start {
        StartMode::EachSlot => for_rank(index, &work.launch),
        StartMode::EachReplica => (format!("replica {index}"), &work.launch, index, 0),
        StartMode::Leader => ("driver".into(), &work.launch, 0, 0),
    });
    let driven = work
        .ranks
        .iter()
        .flat_map(move |ranks| (0..ranks.total).map(move |rank| for_rank(rank, &ranks.launch)));
    let daemon = Launch { command: work.daemon.clone(), env: work.launch.env.clone() };
    let daemon_facts = facts.clone();
    let daemons = (0..if work.daemon.is_empty() { 0 } else { plan.replicas }).map(move |replica| {
        let words = plan.process(&daemon, &daemon_facts.at(replica, 0, work.slots))?.words;
        Ok((format!("replica {replica}"), command_line(&words)))
    });
    let commands =
        own.chain(driven).map(move |(label, launch, replica, slot): (String, &Launch, u32, u32)| {
            let line = command_line(&plan.process(launch, &facts.at(replica, slot, work.slots))?.words);
            let entry_point =
                if plan.container.command_words == 0 && !plan.agent { "<entry point> " } else { "" };
            Ok((label, format!("{entry_point}{line}").trim_end().to_owned()))
        });
    commands.chain(daemons)
}
