//! `muster status --ranks`: a row for each rank.

use serde_json::{Value, json};

use crate::cli::job::View;
use crate::cli::output::{span, table, with_strong_header};
use crate::protocol::{RankState, Stack, Stacks};

pub fn draw(stacks: &Stacks) -> String {
    let or_dash = |cell: Option<String>| cell.unwrap_or("-".into());
    let rows = in_order(stacks).into_iter().map(|(rank, stack)| {
        [
            or_dash(rank.rank.map(|rank| rank.to_string())),
            rank.replica.to_string(),
            format!("{:?}", rank.state),
            or_dash(rank.step.map(|step| step.to_string())),
            or_dash(rank.silent_seconds.map(|seconds| span(seconds.cast_signed()) + " ago")),
            stack.map(Stack::location).unwrap_or_default(),
        ]
    });
    with_strong_header(table(["RANK", "REPLICA", "STATE", "STEP", "OUTPUT", "WHERE"], rows.collect()))
}

pub fn facts(stacks: &Stacks, view: &View) -> Value {
    let gang = view.gang();
    let facts = |(rank, stack): (RankState, Option<&Stack>)| {
        let pod = gang.binary_search_by_key(&rank.replica, |pod| pod.replica).ok().map(|index| gang[index]);
        let mut facts = json!(rank);
        facts["node"] = json!(pod.map(|pod| &pod.node));
        facts["location"] = json!(stack.map(Stack::location));
        facts
    };
    in_order(stacks).into_iter().map(facts).collect()
}

/// A replica that did not answer gets one row.
fn in_order(stacks: &Stacks) -> Vec<(RankState, Option<&Stack>)> {
    let answered = stacks
        .groups
        .iter()
        .flat_map(|group| group.ranks.iter().map(|rank| (rank.clone(), Some(&group.stack))));
    let unknown = |replica: &u32| RankState { replica: *replica, ..RankState::default() };
    let mut ranks =
        Vec::from_iter(answered.chain(stacks.unanswered.iter().map(|replica| (unknown(replica), None))));
    ranks.sort_by_key(|(rank, _)| (rank.replica, rank.rank));
    ranks
}
