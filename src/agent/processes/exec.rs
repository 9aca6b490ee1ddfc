//! `muster-agent exec`, which `muster exec` runs in a pod: a command with one rank's variables and folder.
//!
//! It takes both from the rank's own process, so it also has what torchrun or mpirun has set.

use std::io::{self, ErrorKind};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, bail};

use super::ranks::Place;
use super::snapshot::variables;
use crate::agent::pod::Settings;
use crate::process;
use crate::protocol::{ADDRESS_VARIABLE, CODE, Environment, ORDERS_VARIABLE};

/// Does not return if the command starts.
pub fn exec(rank: &str, words: &[&str]) -> Result<u8> {
    let settings = Settings::from_env()?;
    let rank: u32 = rank.parse().context("the rank is not a number")?;
    let (local_rank, slots) = (settings.layout().local_rank_of(rank), settings.slots());
    let candidates = processes(&settings)
        .filter_map(|(env, folder)| Some((closeness(&env, rank, local_rank)?, env, folder)));
    let closest = candidates.min_by_key(|(closeness, ..)| *closeness);
    if closest.as_ref().is_none_or(|(closeness, ..)| *closeness == Closeness::Replica && slots > 1) {
        eprintln!("muster: rank {rank} has no process of its own now, so this has only its pod's variables");
    }
    let (mut env, folder) = match closest {
        Some((_, env, folder)) => (env, Some(folder)),
        None => (settings.environment.clone(), code_folder(&settings)),
    };
    // With the PMI variables, any MPI program would join the running job in the rank's place.
    env.retain(|name, _| name != "TERM" && !name.starts_with("PMI"));

    let run = |program: &str, arguments: &[&str]| -> io::Error {
        let mut command = Command::new(program);
        command.args(arguments).envs(&env).current_dir(folder.clone().unwrap_or(".".into())).exec()
    };
    let Some((program, arguments)) = words.split_first() else {
        run("bash", &[]);
        bail!("cannot start bash or sh ({}): name a command after `--`", run("sh", &[]));
    };
    let error = run(program, arguments);
    eprintln!("muster: cannot run {program:?}: {error}");
    // As a shell exits.
    Ok(if error.kind() == ErrorKind::NotFound { 127 } else { 126 })
}

/// How well a process stands for a rank, the best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Closeness {
    Rank,
    /// An MPI or Lightning has given it its place, and no `RANK` to match.
    Placed,
    /// It is no one rank's, such as the program that starts them.
    Replica,
}

fn closeness(env: &Environment, rank: u32, local_rank: u32) -> Option<Closeness> {
    let place = Place::new(env);
    match (place.local_rank, place.mpi_rank) {
        (Some(given), _) if given == local_rank && place.rank == Some(rank) => Some(Closeness::Rank),
        (_, Some(given)) => (given == rank).then_some(Closeness::Placed),
        (Some(given), None) => (given == local_rank).then_some(Closeness::Placed),
        (None, None) => Some(Closeness::Replica),
    }
}

/// The variables and the folder of each process that this replica's agent has started, the oldest first.
fn processes(settings: &Settings) -> impl Iterator<Item = (Environment, PathBuf)> {
    process::all().into_iter().filter_map(|process| {
        let env = variables(process.pid);
        // Only the agent, and commands such as this one, have the orders.
        if env.get(ADDRESS_VARIABLE) != Some(&settings.address) || env.contains_key(ORDERS_VARIABLE) {
            return None;
        }
        Some((env, process::link(process.pid, "cwd").filter(|folder| folder.is_dir())?))
    })
}

fn code_folder(settings: &Settings) -> Option<PathBuf> {
    let within = settings.orders.work.code.as_ref()?.working_dir.as_ref()?;
    Some(settings.path(CODE).join(within)).filter(|folder| folder.is_dir())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_launcher_is_not_taken_for_the_rank_of_its_number_nor_one_rank_for_another() {
        for (variables, expected) in [
            ("RANK=3 LOCAL_RANK=1", Some(Closeness::Rank)),
            ("RANK=2 LOCAL_RANK=0", None),
            ("RANK=3", Some(Closeness::Replica)),
            ("RANK=1 LOCAL_RANK=1", Some(Closeness::Placed)),
            ("PMI_RANK=3", Some(Closeness::Placed)),
            ("OMPI_COMM_WORLD_RANK=2", None),
        ] {
            let pairs = variables.split(' ').filter_map(|pair| pair.split_once('='));
            let env = pairs.map(|(name, value)| (name.into(), value.into())).collect();
            assert_eq!(closeness(&env, 3, 1), expected, "{variables}");
        }
    }
}
