//! `muster-agent exec`, which `muster exec` runs in a pod: a command with one rank's variables and folder.
//!
//! It takes both from the rank's own process, so it also has what torchrun or mpirun has set.

use std::io::{self, ErrorKind};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, bail};

use super::snapshot::{Process, Scope};
use super::{place, ranks};
use crate::agent::pod::Settings;
use crate::agent::python::{IMPORTS_VARIABLE, STANDBY_VARIABLE};
use crate::process;
use crate::protocol::CODE;

/// Does not return if the command starts.
pub fn exec(rank: &str, words: &[&str]) -> Result<u8> {
    let settings = Settings::from_env()?;
    let rank: u32 = rank.parse().context("the rank is not a number")?;
    let layout = settings.layout();
    let trees = ranks::numbered(&Scope::Address(settings.address.clone()), layout.rank(settings.replica, 0));
    let folder_of = |process: &Process| process::link(process.pid, "cwd").filter(|folder| folder.is_dir());
    let processes =
        Vec::from_iter(trees.iter().flat_map(Process::family).filter(|it| folder_of(it).is_some()));
    let own = own_process(&processes, rank, layout.local_rank_of(rank));
    let launcher = processes.iter().copied().find(|process| process.rank.is_none());
    // In a replica with one rank, whatever runs there is that rank's.
    if own.is_none() && (launcher.is_none() || layout.slots() > 1) {
        eprintln!("muster: rank {rank} has no process of its own now, so this has only its pod's variables");
    }
    let (mut env, folder) = match own.or(launcher) {
        Some(process) => (process.variables.clone(), folder_of(process)),
        None => (settings.environment.clone(), code_folder(&settings)),
    };
    // With the PMI variables, any MPI program would join the running job in the rank's place.
    env.retain(|name, _| name != "TERM" && !name.starts_with("PMI"));
    // A rank removes these as it starts, but its process still shows them.
    env.retain(|name, _| name != IMPORTS_VARIABLE && name != STANDBY_VARIABLE);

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

/// The first process with the rank's number and, if any has both, its slot: the rank wrapper has only the number.
/// The slot alone will do, since torchrun's own rendezvous may put the replicas in another order.
fn own_process<'a>(processes: &[&'a Process], rank: u32, slot: u32) -> Option<&'a Process> {
    let has_number = |process: &Process| process.rank == Some(rank);
    let has_slot = |process: &Process| place::number(&process.variables, "LOCAL_RANK") == Some(slot);
    let candidates = processes.iter().copied().filter(|process| has_number(process) || has_slot(process));
    candidates.min_by_key(|process| (!has_number(process), !has_slot(process)))
}

fn code_folder(settings: &Settings) -> Option<PathBuf> {
    let within = settings.orders.work.code.as_ref()?.working_dir.as_ref()?;
    Some(settings.path(CODE).join(within)).filter(|folder| folder.is_dir())
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::process::Stdio;

    use super::*;
    use crate::agent::processes::Role;
    use crate::protocol::ADDRESS_VARIABLE;

    /// A process with the first of these variables, whose only child has the next, and so on.
    fn chain(generations: &[&str]) -> Option<Process> {
        let (own, below) = generations.split_first()?;
        let stat = process::Stat::read(rustix::process::getpid())?;
        let pairs = own.split(' ').filter_map(|pair| pair.split_once('='));
        Some(Process {
            pid: stat.pid,
            stat,
            role: Role::Launcher,
            program: (*own).into(),
            words: Vec::new(),
            variables: pairs.map(|(name, value)| (name.into(), value.into())).collect(),
            executable: None,
            streams: Default::default(),
            rank: None,
            is_placed: false,
            children: Vec::from_iter(chain(below)),
        })
    }

    #[test]
    fn a_launcher_is_not_taken_for_the_rank_of_its_number_nor_one_rank_for_another() {
        for (generations, expected) in [
            (&["RANK=1", "RANK=3 LOCAL_RANK=1", "RANK=3 LOCAL_RANK=1 HELPER=1"][..], Some(1)),
            (&["RANK=1", "RANK=2 LOCAL_RANK=0"], None),
            (&["RANK=3", "RANK=3"], None),
            (&["RANK=1", "RANK=1 LOCAL_RANK=1"], Some(1)),
            (&["RANK=1", "RANK=7 LOCAL_RANK=1"], Some(1)),
            (&["", "PMI_RANK=3"], Some(1)),
            (&["", "PMI_RANK=3", "PMI_RANK=3 RANK=3 LOCAL_RANK=1"], Some(2)),
            (&["", "OMPI_COMM_WORLD_RANK=2"], None),
        ] {
            let mut launcher = chain(generations).unwrap();
            ranks::number_children(&mut launcher, 2);
            let found = own_process(&launcher.family(), 3, 1).map(|process| &*process.program);
            assert_eq!(found, expected.map(|depth| generations[depth]), "{generations:?}");
        }
    }

    #[test]
    fn a_rank_with_no_launcher_above_it_keeps_its_number() {
        for (variables, expected) in [
            (&["HOROVOD_RANK"][..], Some(3)),
            (&["PMI_RANK"], Some(3)),
            (&["RANK", "LOCAL_RANK"], Some(3)),
            (&["RANK"], None),
        ] {
            let address = format!("{:x}", fastrand::u64(..));
            let mut shell = Command::new("sh");
            shell.args(["-c", "echo; read line"]).envs(variables.iter().map(|name| (name, "3")));
            shell.env(ADDRESS_VARIABLE, &address).stdin(Stdio::piped()).stdout(Stdio::piped());
            let mut shell = shell.spawn().unwrap();
            shell.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
            let trees = ranks::numbered(&Scope::Address(address), 2);
            shell.wait().unwrap();
            assert_eq!(Vec::from_iter(trees.iter().map(|top| top.rank)), [expected], "{variables:?}");
        }
    }
}
