//! JAX and TensorFlow find their peers with no arguments.

use crate::pytorch::assert_one_gang;
use crate::support::{Manifest, Test};

fn example(name: &str) -> Manifest {
    Manifest::example(name).environment("jax-tensorflow").across_nodes()
}

#[test]
fn jax() {
    let test = Test::start();
    assert_one_gang(&test.submit(example("jax")), 2);
}

#[test]
fn jax_keeps_all_of_a_pods_gpus() {
    let test = Test::start();
    let report = "import jax; jax.distributed.initialize(); print('sees', jax.config.values['jax_cuda_visible_devices'])";
    let spec = format!("{{command: [python, -c, {report:?}], accelerator: {{type: GPU, count: 3}}}}");
    assert_eq!(test.submit(example("jax").with(&spec)).succeeds().printed("sees "), ["0,1,2"; 2]);
}

#[test]
fn jax_meets_with_the_arguments_that_kubeflows_examples_give() {
    let test = Test::start();
    let report = "import jax, os; env = os.environ; \
        jax.distributed.initialize(env['JAX_COORDINATOR_ADDRESS'], int(env['JAX_NUM_PROCESSES']), int(env['JAX_PROCESS_ID'])); \
        print('is process', jax.process_index(), 'of', jax.process_count())";
    let job = test.submit(example("jax").with(&format!("command: [python, -c, {report:?}]")));
    assert_eq!(job.succeeds().printed("is process "), ["0 of 2", "1 of 2"]);
}

#[test]
fn tensorflow() {
    let test = Test::start();
    assert_one_gang(&test.submit(example("tensorflow")), 2);
}
