//! What a process's variables say of its place in the gang.

use crate::protocol::Environment;

/// These launchers' ranks may inherit a `RANK` that is not their own.
const MPI_RANK_VARIABLES: [&str; 3] = ["OMPI_COMM_WORLD_RANK", "PMI_RANK", "HOROVOD_RANK"];

pub struct Place {
    pub rank: Option<u32>,
    pub local_rank: Option<u32>,
}

impl Place {
    /// The rank that an MPI has given counts instead of `RANK` and `LOCAL_RANK`.
    pub fn of(variables: &Environment) -> Self {
        match MPI_RANK_VARIABLES.into_iter().find_map(|name| number(variables, name)) {
            Some(rank) => Self { rank: Some(rank), local_rank: None },
            None => Self { rank: number(variables, "RANK"), local_rank: number(variables, "LOCAL_RANK") },
        }
    }
}

/// `RANK` alone is no proof: a launcher has one too, which counts pods.
pub fn belong_to_rank(variables: &Environment) -> bool {
    MPI_RANK_VARIABLES.into_iter().chain(["LOCAL_RANK"]).any(|name| variables.contains_key(name))
}

pub fn number(variables: &Environment, name: &str) -> Option<u32> {
    variables.get(name)?.parse().ok()
}
