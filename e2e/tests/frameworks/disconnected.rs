//! A job that trains separate copies is `Disconnected`, and a real gang never is.

use serde_json::Value;

use crate::support::{Manifest, Test, items};

/// After its own beginning, which defines `reduce`, each replica shows steps for long enough to be judged.
const LOOP: &str = "
import time
for step in range(1, 25):
    reduce()
    print(f'step {step} loss 0.5')
    time.sleep(0.25)
";

/// LightningCLI passes `num_nodes=1` unless it is told otherwise.
const LIGHTNING: &str = "
import lightning, time, torch

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch):
        time.sleep(0.25)
        self.log('train_loss', 1.0, prog_bar=True)
        return self.weight

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

lightning.Trainer(num_nodes=1, max_epochs=1, logger=False, enable_checkpointing=False).fit(Model(), torch.utils.data.DataLoader(range(80)))
";

fn concerns(environment: &str, launcher: &str, program: &str) -> Vec<Value> {
    let test = Test::start();
    test.write("train.py", program);
    let spec = format!("{{command: [python, train.py], replicas: 2, launcher: {{type: {launcher}}}}}");
    let job = test.submit(test.share(Manifest::new("job", &spec).environment(environment), "/workspace"));
    let status = job.succeeds().status();
    assert!(status["training"]["step"].as_u64() >= Some(24), "{status}");
    items(&status["concerns"]).iter().map(|concern| concern["type"].clone()).collect()
}

#[track_caller]
fn assert_connected(environment: &str, launcher: &str, beginning: &str) {
    assert_eq!(concerns(environment, launcher, &format!("{beginning}{LOOP}")), [""; 0]);
}

#[test]
fn lightning_with_one_node_is() {
    assert_eq!(concerns("libraries", "PerDevice", LIGHTNING), ["Disconnected"]);
}

#[test]
fn gloo_is_not() {
    let gloo = "import atexit, torch.distributed as d; d.init_process_group('gloo'); atexit.register(d.destroy_process_group)";
    assert_connected("torch", "PerDevice", &format!("{gloo}; reduce = d.barrier"));
}

#[test]
fn mpi_is_not() {
    assert_connected("openmpi5", "MPI", "from mpi4py import MPI; reduce = MPI.COMM_WORLD.Barrier");
}

#[test]
fn jax_is_not() {
    let jax = "import jax; jax.distributed.initialize(); from jax.experimental import multihost_utils as m";
    assert_connected(
        "jax-tensorflow",
        "JAX",
        &format!("{jax}; reduce = lambda: m.sync_global_devices('step')"),
    );
}

#[test]
fn tensorflow_is_not() {
    let tensorflow = "import tensorflow as tf; s = tf.distribute.MultiWorkerMirroredStrategy()";
    let reduce = "reduce = lambda: s.reduce('SUM', s.run(lambda: tf.ones(())), axis=None)";
    assert_connected("jax-tensorflow", "TensorFlow", &format!("{tensorflow}; {reduce}"));
}
