//! A job's ranks, from its agents' answers.

use serde::Serialize;

use super::pod::PodView;
use crate::protocol::{RankState, Stack, Stacks};

#[derive(Serialize)]
pub struct RankView {
    #[serde(flatten)]
    pub process: RankState,
    pub node: Option<Box<str>>,
    /// Where it is in its code. Absent if its replica did not answer.
    pub location: Option<String>,
}

/// The ranks in order. A replica that did not answer stands as one rank. `replicas` must be in order too.
pub fn in_order(stacks: &Stacks, replicas: &[PodView]) -> Vec<RankView> {
    let view = |process: RankState, stack: Option<&Stack>| {
        let index = replicas.binary_search_by_key(&process.replica, |pod| pod.replica).ok();
        let node = index.and_then(|index| replicas[index].node.clone());
        RankView { process, node, location: stack.map(Stack::location) }
    };
    let mut ranks = Vec::new();
    for group in &stacks.groups {
        ranks.extend(group.ranks.iter().map(|process| view(process.clone(), Some(&group.stack))));
    }
    for &replica in &stacks.unanswered {
        ranks.push(view(RankState { replica, ..RankState::default() }, None));
    }
    ranks.sort_by_key(|rank| (rank.process.replica, rank.process.rank));
    ranks
}
