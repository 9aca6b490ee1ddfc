//! What kind of program a process runs, as far as a stop must know.

use super::snapshot::Process;
use crate::process;

const SHELLS: [&str; 9] = ["busybox", "sh", "bash", "dash", "ash", "zsh", "ksh", "mksh", "fish"];
/// These handle SIGTERM only to pass it on, to too many processes or too few. They end when their child does.
const WRAPPERS: [&str; 7] = ["timeout", "dumb-init", "tini", "uv", "sudo", "su", "runuser"];
/// Open MPI's launchers and daemons. Like those of any MPI, they answer SIGTERM by killing their ranks.
const OPEN_MPI: [&str; 6] = ["mpirun", "orterun", "orted", "prterun", "prte", "prted"];
/// The same of MPICH and Intel MPI.
const HYDRA: [&str; 3] = ["mpiexec", "hydra_pmi_proxy", "hydra_bstrap_proxy"];

impl Process {
    /// Whether it can save: it handles SIGTERM, and not only to pass it on.
    pub(super) fn is_trainer(&self) -> bool {
        let stat = &self.stat;
        // One that blocks the signal takes it with sigwait or a signalfd.
        let handles = (stat.catches_sigterm || stat.blocks_sigterm) && !stat.ignores_sigterm;
        handles && !self.is_shell() && !self.is_wrapper() && !self.is_remote_shell()
    }

    pub fn only_starts_others(&self) -> bool {
        self.is_shell() || self.is_wrapper() || self.is_agent()
    }

    pub fn is_shell(&self) -> bool {
        SHELLS.contains(&&*self.program)
    }

    pub(super) fn is_wrapper(&self) -> bool {
        WRAPPERS.contains(&&*self.program)
    }

    pub(super) fn is_mpi_launcher(&self) -> bool {
        // As in `mpiexec.hydra` and `mpirun.openmpi`.
        let name = self.program.split('.').next().unwrap_or_default();
        OPEN_MPI.contains(&name) || HYDRA.contains(&name)
    }

    /// A remote shell's command is stopped by the agent of the replica in which it runs.
    pub(super) fn is_remote_shell(&self) -> bool {
        matches!(&*self.program, "ssh" | "muster-rsh") && self.is_agent()
    }

    /// Whether it is `ray job submit`. The job is stopped by the agent of the replica in which it runs.
    pub(super) fn follows_ray_job(&self) -> bool {
        matches!(self.script(), "ray" | "ray.scripts.scripts")
            && self.words.windows(2).any(|pair| pair == ["job", "submit"])
    }

    fn is_agent(&self) -> bool {
        self.executable == process::link("self", "exe")
    }
}
