//! Real trainers with DataLoader workers save when they are stopped, under each launcher and MPI, and in the libraries.

use serde_json::json;

use crate::mpi::under_each_mpi;
use crate::support::{Job, Manifest, Test, name, wait_until};

under_each_mpi!(ranks_of_a_drivers_mpirun_save_though_one_exits_first);

const SAVER: &str = include_str!("../cluster/saving.py");

fn job<'a>(test: &'a Test, script: &str, spec: &str, environments: &[&str]) -> Job<'a> {
    test.write("saving.py", script);
    let manifest = test.share(Manifest::new("saver", spec).with("workingDir: /shared"), "/shared");
    test.submit(environments.iter().fold(manifest, |manifest, name| manifest.environment(name)))
}

/// Ends the job with a deadline, which keeps its pods and their logs.
#[track_caller]
fn assert_saves(job: &Job) {
    job.noted(2, "up");
    job.patch("spec: {activeDeadlineSeconds: 1}");
    job.noted(2, "saved");
    let mut notes = job.notes();
    notes.retain(|note| note.starts_with("saved"));
    notes.sort();
    assert_eq!(notes, ["saved 0 after 1", "saved 1 after 1"]);
}

fn ranks_of_a_drivers_mpirun_save_though_one_exits_first(mpi: &str) {
    let test = Test::start();
    // The agents, not the end of so long a grace period, must end the pods.
    let spec = "{command: [mpirun, -np, '2', python, saving.py, fork], replicas: 2,
        podTemplate: {spec: {terminationGracePeriodSeconds: 3600}}}";
    let job = job(&test, SAVER, spec, &["torch", mpi]);
    assert_saves(&job);
    wait_until("the agents to exit", || {
        job.pods()
            .iter()
            .all(|pod| pod["status"]["containerStatuses"][0]["state"]["terminated"]["exitCode"] == 143)
    });
    assert_eq!(job.printed("saved "), ["0", "1"]);
}

#[test]
fn ranks_of_the_mpi_launcher_save() {
    let test = Test::start();
    let spec = "{command: [python, saving.py, spawn], replicas: 2, launcher: {type: MPI}}";
    assert_saves(&job(&test, SAVER, spec, &["torch", "openmpi5"]));
}

/// Suspends a launcher's two ranks, and then evicts those that it starts behind a shell.
fn saves_under(launcher: &str, environment: &str) {
    let test = Test::start();
    let spec = "{updatePolicy: Rerun, launcher: {type: PerPod, processesPerReplica: 2}, command:";
    let words = Vec::from_iter(launcher.split(' ').chain(["saving.py"]));
    let job = job(&test, include_str!("accumulating.py"), &format!("{spec} {words:?}}}"), &[environment]);
    job.noted(2, "up");
    job.patch("spec: {suspend: true}");
    job.lets_go();

    job.patch(&format!("spec: {{suspend: false, command: [sh, -c, '{launcher} saving.py 2>&1 | tee log']}}"));
    job.noted(4, "up");
    let pod = &job.pods()[0];
    test.evict(name(pod));
    job.noted(4, "saved");

    let mut notes = job.notes();
    notes.retain(|note| note.starts_with("saved"));
    assert_eq!(notes, ["saved 0 after 1", "saved 1 after 1"].repeat(2));
}

#[test]
fn ranks_of_torchrun_save() {
    saves_under("torchrun", "torch");
}

#[test]
fn ranks_of_accelerate_save() {
    saves_under("accelerate launch --multi_gpu --num_processes=2", "libraries");
}

#[test]
fn ranks_of_deepspeed_save() {
    saves_under(
        "deepspeed --no_ssh --hostfile=$(MUSTER_HOSTFILE) --node_rank=0 --master_addr=$(MASTER_ADDR)",
        "deepspeed",
    );
}

/// Rank 0 takes two locks as PyTorch does for a build, and rank 1 then fails once.
const BUILDING: &str = r#"
import os, sys, time
from torch.utils.cpp_extension import _get_build_directory
from torch.utils.file_baton import FileBaton
is_first, shared = os.environ['MUSTER_RESTARTS'] == '0', FileBaton(os.environ['MUSTER_JOB'] + '.lock')
if os.environ['RANK'] == '0':
    own = FileBaton(os.path.join(_get_build_directory('extension', False), 'lock'))
    own.try_acquire() or own.wait()
    shared.try_acquire()
    time.sleep(600 * is_first)
elif is_first:
    while not os.path.exists(shared.lock_file_path):
        time.sleep(0.1)
    sys.exit(1)
"#;

#[test]
fn a_restart_deletes_a_file_baton_of_the_pods_own_and_none_on_a_shared_volume() {
    let test = Test::start();
    test.write("building.py", BUILDING);
    // torchrun ends rank 0 by itself, before the agent knows of the failure.
    let jobs = ["python", "torchrun"].map(|program| {
        let spec = format!("{{command: [{program}, building.py], launcher: {{processesPerReplica: 2}}}}");
        let manifest = Manifest::new(program, &spec).with("workingDir: /shared").environment("torch");
        test.submit(test.share(manifest, "/shared"))
    });
    for job in jobs {
        let status = job.reaches("Succeeded");
        assert_eq!((&status["restarts"], &status["attempt"]), (&json!(1), &json!(1)));
        assert!(test.folder.join(format!("{}.lock", job.name)).exists());
    }
}

const NOTE: &str = r#"
import os, signal, time, torch
signals = []
def note(text):
    with open('saver.notes', 'a') as notes:
        notes.write(f'{text}\n')
"#;

/// Lightning's first rank starts the other, and passes SIGTERM on to it.
const LIGHTNING: &str = r#"
import lightning
signal.signal(signal.SIGTERM, lambda *_: signals.append(1))
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
    def training_step(self, batch, index):
        if index == 3:
            # Lightning's handler runs a collective, so the signal must find the ranks between two others.
            self.trainer.strategy.barrier()
            note('up')
            while not signals:
                time.sleep(0.05)
            time.sleep(2)
            assert all(worker.is_alive() for worker in torch.multiprocessing.active_children())
            note(f'saved {self.global_rank} after {len(signals)}')
        return self.weight.square()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())
lightning.Trainer(barebones=True).fit(Model(), torch.utils.data.DataLoader(range(1000), num_workers=1))
"#;

#[test]
fn lightnings_own_ranks_get_one_sigterm_each() {
    let test = Test::start();
    let spec = "{command: [python, saving.py], launcher: {type: PerPod, processesPerReplica: 2}}";
    assert_saves(&job(&test, &format!("{NOTE}{LIGHTNING}"), spec, &["libraries"]));
}
