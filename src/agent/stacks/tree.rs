//! A replica's processes, each with the rank that its variables give it.

use std::collections::BTreeMap;

use rustix::process::{Pid, getpid};

use crate::agent::processes::{Process, only_starts_others, variables};
use crate::process::{self, Stat};

/// These launchers' ranks may inherit a `RANK` that is not their own.
const MPI_RANK_VARIABLES: [&str; 3] = ["OMPI_COMM_WORLD_RANK", "PMI_RANK", "HOROVOD_RANK"];

/// A process and its descendants.
pub struct Tree {
    pub(super) stat: Stat,
    pub(super) program: String,
    pub(super) rank: Option<u32>,
    /// Whether its parent gave it a place in the gang, and did not only pass its own on.
    pub(super) is_placed: bool,
    pub(super) only_starts_others: bool,
    pub(super) children: Vec<Tree>,
}

/// What the agent knows of the processes that it has started.
pub struct Launched {
    /// The rank, if any, of each.
    pub ranks: BTreeMap<i32, Option<u32>>,
    pub daemon: Option<Pid>,
    /// That of the replica's first slot.
    pub first_rank: u32,
}

/// A process's variables when it started.
#[derive(Clone, Copy, Default, PartialEq)]
struct Place {
    rank: Option<u32>,
    local_rank: Option<u32>,
}

impl Tree {
    /// The agent's descendants, less the daemon's.
    pub(super) fn read_all(launched: &Launched) -> Vec<Self> {
        let all = process::descendants();
        let roots =
            all.iter().filter(|root| root.parent == Some(getpid()) && Some(root.pid) != launched.daemon);
        let tree = |root: &Stat| {
            let place = Place::of(root.pid);
            let rank = launched.ranks.get(&root.pid.as_raw_pid()).copied().unwrap_or(place.rank);
            Self::new(&Process::read(root, &all), place, rank, launched.first_rank)
        };
        roots.filter(|root| !root.ended).map(tree).collect()
    }

    fn new(process: &Process, place: Place, rank: Option<u32>, first_rank: u32) -> Self {
        let mut has_siblings = false;
        let alive = process.children.iter().filter(|child| !child.stat.ended);
        let children = Vec::from_iter(alive.map(|child| (child, Place::of(child.pid))));
        let gives_ranks = children
            .iter()
            .any(|(_, child_place)| child_place.rank.is_some() && child_place.rank != place.rank);
        let child = |(child, child_place): (&Process, Place)| {
            // A launcher's own `RANK` may happen to be that of its first child.
            let by_variable = child_place
                .rank
                .filter(|rank| child_place.rank != place.rank || (gives_ranks && *rank == first_rank));
            let by_slot = child_place
                .local_rank
                .filter(|_| by_variable.is_none() && child_place.local_rank != place.local_rank);
            // Lightning's first rank starts the replica's others, and gives them only a local rank.
            has_siblings |= by_slot > Some(0);
            let given = by_variable.or(by_slot.map(|slot| first_rank.saturating_add(slot)));
            Self { is_placed: given.is_some(), ..Self::new(child, child_place, given.or(rank), first_rank) }
        };
        let children = children.into_iter().map(child).collect();
        Self {
            stat: process.stat,
            program: process.program.replace(char::is_control, "?"),
            rank: rank.or(has_siblings.then_some(first_rank)),
            is_placed: false,
            only_starts_others: only_starts_others(process),
            children,
        }
    }

    /// The processes that have started ranks.
    pub fn launchers(&self) -> Vec<Stat> {
        let own = self.children.iter().any(|child| child.is_placed).then_some(self.stat);
        own.into_iter().chain(self.children.iter().flat_map(Self::launchers)).collect()
    }
}

impl Place {
    fn of(pid: Pid) -> Self {
        let variables = variables(pid);
        let number = |name| variables.iter().find(|(given, _)| given == name)?.1.parse().ok();
        match MPI_RANK_VARIABLES.into_iter().find_map(number) {
            Some(rank) => Self { rank: Some(rank), local_rank: None },
            None => Self { rank: number("RANK"), local_rank: number("LOCAL_RANK") },
        }
    }
}
