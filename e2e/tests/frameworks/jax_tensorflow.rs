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
fn tensorflow() {
    let test = Test::start();
    assert_one_gang(&test.submit(example("tensorflow")), 2);
}
