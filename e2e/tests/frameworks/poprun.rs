//! The `Poprun` launcher, against a stand-in `poprun` that starts its instances with the real Open MPI.

use crate::mpi::assert_summed;
use crate::support::{Manifest, Test, text};

fn example(test: &Test) -> Manifest {
    test.write("poprun", include_str!("poprun.py"));
    let example = Manifest::example("poprun").with("env: [{name: PATH, value: '/poplar:$(PATH)'}]");
    test.share(example, "/poplar").environment("openmpi4").across_nodes()
}

#[test]
fn the_example_gives_poprun_its_flags_and_sums_over_both_pods() {
    let test = Test::start();
    let job = test.submit(example(&test));

    assert_summed(&job);
    assert_eq!(
        job.printed("poprun "),
        [
            "has 8 replicas of 2 IPUs",
            "updates it: no",
            "uses sweep at vipu.example.org:8090",
            "writes to /muster/cache"
        ]
    );
}

#[test]
fn instances_keep_the_variables_that_poprun_gives_them() {
    let test = Test::start();
    let show =
        "command: [echo, 'has $(RANK) $(POPDIST_REPLICA_INDEX_OFFSET) $(IPUOF_VIPU_API_PARTITION_ID)']";
    let job = test.submit(example(&test).with(show));

    assert_eq!(job.succeeds().printed("] has "), ["0 0 sweep", "1 2 sweep", "2 4 sweep", "3 6 sweep"]);
}

#[test]
fn popruns_failure_is_the_jobs() {
    let test = Test::start();
    let wrong = "{launcher: {args: [--update-partition, maybe]}, failurePolicy: {maxRestarts: 0}}";
    let status = test.submit(example(&test).with(wrong)).reaches("Failed");

    assert_eq!(status["failures"][0]["exitCode"], 2);
    assert!(text(&status["message"]).contains("poprun: error: argument --update-partition"));
}
