//! Each MPI spans the replicas, in an image with no ssh.

use crate::support::{Manifest, Test};

const ALL_REDUCE: &str = "
import os, socket
from mpi4py import MPI
world = MPI.COMM_WORLD
total, hosts = world.allreduce(world.rank + 1), set(world.allgather(socket.gethostname()))
os.write(1, f'sum {total} over {len(hosts)} hosts\\n'.encode())
";

fn all_reduce(mpi: &str) {
    let test = Test::start();
    test.write("all_reduce.py", ALL_REDUCE);
    let spec =
        "{command: [python, all_reduce.py], replicas: 2, launcher: {type: MPI, processesPerReplica: 2}}";
    let job =
        test.submit(test.share(Manifest::new("sum", spec).environment(mpi).across_nodes(), "/workspace"));

    assert_eq!(job.succeeds().printed("sum "), ["10 over 2 hosts"; 4]);
}

#[test]
fn open_mpi_4() {
    all_reduce("openmpi4");
}

#[test]
fn open_mpi_5() {
    all_reduce("openmpi5");
}

#[test]
fn mpich() {
    all_reduce("mpich");
}

#[test]
fn intel_mpi() {
    all_reduce("intelmpi");
}
