//! The libraries built on PyTorch form one world, and the words that a refusal suggests do work.

use crate::progress::shown;
use crate::support::{Job, Manifest, Test, items, text, wait_until};

/// In the examples, rank r pulls a weight towards r + 1. Alone, each would stop at 1.
#[track_caller]
pub fn assert_one_gang(job: &Job, ranks: u32) {
    let mean = f64::from(ranks + 1) / 2.0;
    let mut results = job.succeeds().printed("process ");
    results.retain(|line| line.contains(" reached "));
    assert_eq!(
        results,
        Vec::from_iter((0..ranks).map(|rank| format!("{rank} of {ranks} reached {mean:.3}")))
    );
}

fn example(name: &str) -> Manifest {
    let environment = if name == "deepspeed" { name } else { "libraries" };
    Manifest::example(name).environment(environment).across_nodes()
}

/// The words in the last pair of backticks of the operator's refusal.
fn suggestion(test: &Test, manifest: Manifest) -> Vec<String> {
    let status = test.submit(manifest.named("refused")).reaches("Failed");
    let quoted = text(&status["message"]).rsplit('`').nth(1).unwrap();
    quoted.split(' ').map(str::to_owned).collect()
}

/// The example is the bare command with the suggested words, so running it proves them.
fn trains_as_suggested(name: &str, program: &[&str]) {
    let test = Test::start();
    let script = format!("train_{name}.py");
    let bare = example(name).with(&format!("command: {:?}", [program, &[&script]].concat()));
    let suggested = suggestion(&test, bare).join(" ");
    let command: Vec<_> =
        items(&example(name).0["spec"]["command"]).iter().map(text).map(String::from).collect();
    assert_eq!(command.join(" "), format!("{} {suggested} {script}", program.join(" ")));

    assert_one_gang(&test.submit(example(name)), 4);
}

#[test]
fn accelerate_launch() {
    trains_as_suggested("accelerate", &["accelerate", "launch"]);
}

#[test]
fn deepspeed_launcher() {
    trains_as_suggested("deepspeed", &["deepspeed"]);
}

#[test]
fn accelerate_with_no_launcher() {
    let test = Test::start();
    let plain = "{command: [python, train_accelerate.py], launcher: {processesPerReplica: 1}}";
    assert_one_gang(&test.submit(example("accelerate").with(plain)), 2);
}

#[test]
fn lightning_started_for_each_rank() {
    let test = Test::start();
    let job = test.submit(example("lightning"));
    assert_one_gang(&job, 4);
    // Rank 0 pulls towards 1, and the weight has reached 2.5.
    assert_eq!(shown(&job.status()), "20/20 2.25");
}

#[test]
fn lightning_starting_its_own_ranks() {
    let test = Test::start();
    assert_one_gang(&test.submit(example("lightning").with("launcher: {type: PerPod}")), 4);
}

#[test]
fn transformers_trainer() {
    let test = Test::start();
    let job = test.submit(example("transformers"));

    // 32 samples in batches of 4 on 4 ranks, three times over. Alone, a rank would take 24 steps.
    assert_eq!(job.succeeds().printed(" of 4 took "), ["6 steps"; 4]);
    // Each rank saw other samples, so only shared gradients leave them with the same weights.
    let sums = job.printed("weight sum ");
    assert_eq!(sums, vec![sums[0].clone(); 4]);

    let logs = job.logs();
    let last_loss = logs.rsplit("{'loss': '").next().unwrap().split('\'').next().unwrap();
    assert_eq!(shown(&job.status()), format!("6/6 {last_loss}"));
}

/// The group's sockets close when its threads end.
const COUNT_SOCKETS_AT_EXIT: &str = "
import atexit, pathlib
atexit.register(lambda: print('sockets', sum(fd.is_socket() for fd in pathlib.Path('/proc/self/fd').iterdir())))
";

/// A thread of gloo's that outlives the script aborts the rank now and then, too seldom for other tests to show.
#[test]
fn transformers_and_lightning_end_their_group_before_python_exits() {
    let test = Test::start();
    test.write("sitecustomize.py", COUNT_SOCKETS_AT_EXIT);
    let spec = "{launcher: {processesPerReplica: 1}, env: [{name: PYTHONPATH, value: /shared}]}";
    for name in ["transformers", "lightning"] {
        let job = test.submit(test.share(example(name).with(spec), "/shared"));
        assert_eq!(job.succeeds().printed("sockets "), ["0"; 2], "{name}");
    }
}

#[test]
fn ignite_on_gloo() {
    let test = Test::start();
    let job = test.submit(example("ignite"));

    assert_one_gang(&job, 4);
    assert_eq!(job.printed("announced by "), ["rank 3"]);
    let expected = [(0, 4), (1, 2), (2, 4), (3, 4)]
        .map(|(rank, even)| format!("r{rank} sum 10 names ['r0', 'r1', 'r2', 'r3'] last r3 even {even}"));
    assert_eq!(job.printed("on gloo: "), expected);
}

#[test]
fn two_dashes_keep_a_hyperparameter_from_torchrun() {
    let test = Test::start();
    test.write("echo.py", "import sys; print('given', *sys.argv[1:])");
    let spec = "{command: [torchrun, echo.py], hyperparameters: {r: 8, log: x}}";
    let manifest = test.share(Manifest::new("dashes", spec).environment("torch"), "/workspace");
    assert_eq!(suggestion(&test, manifest.clone()), ["--"]);

    let job = test.submit(manifest.with("command: [torchrun, --, echo.py]"));
    assert_eq!(job.succeeds().printed("given "), ["--log x --r 8"]);
}

/// muster cannot see the option in a script. The first start fails, so that the pods must meet twice.
#[test]
fn torchrun_meets_by_c10d_with_no_endpoint() {
    let test = Test::start();
    let sum = "import os, torch, torch.distributed as dist
dist.init_process_group('gloo')
total = torch.tensor(dist.get_rank() + 1)
dist.all_reduce(total)
dist.destroy_process_group()
assert os.environ['MUSTER_RESTARTS'] != '0'
print('the sum is', total.item())";
    test.write("sum.py", sum);
    test.write("run.sh", "exec torchrun --rdzv_backend=c10d sum.py");
    let manifest = Manifest::new("c10d", "{replicas: 2, command: [sh, run.sh]}").environment("torch");
    let job = test.submit(test.share(manifest.across_nodes(), "/workspace"));

    assert_eq!(job.reaches("Succeeded")["restarts"], 1);
    wait_until("both sums", || job.printed("the sum is ") == ["3"; 2]);
}
