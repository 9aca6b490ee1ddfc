//! The `Driver` launcher: the user's own mpirun line or script.

use crate::mpi::{assert_summed, under_each_mpi};
use crate::support::{Manifest, Test, text, wait_until};

under_each_mpi!(the_example_sums_over_both_pods);

fn the_example_sums_over_both_pods(mpi: &str) {
    let test = Test::start();
    assert_summed(&test.submit(Manifest::example("driver").environment(mpi).across_nodes()));
}

#[test]
fn a_script_written_for_an_mpijob_runs() {
    let test = Test::start();
    let script = r#"
        set -e
        for host in $(cut -d ' ' -f 1 /etc/mpi/hostfile); do ssh -o ConnectTimeout=2 "$host" true; done
        export NOTE='a "b"'
        mpirun --allow-run-as-root -np 4 --hostfile /etc/mpi/hostfile -bind-to none -map-by slot \
            -x NOTE -x PATH -mca pml ob1 -mca btl ^openib -mca plm_rsh_args '-p 2222 -o ConnectionAttempts=10' \
            sh -c 'echo "note $NOTE"; exec python all_reduce.py'"#;
    let mut manifest = Manifest::example("driver").with("launcher: {type: Driver}").environment("openmpi4");
    manifest.0["spec"]["command"] = ["bash", "-c", script].into();
    let job = test.submit(manifest.across_nodes());

    assert_summed(&job);
    assert_eq!(job.printed("note "), [r#"a "b""#; 4]);
}

#[test]
fn ssh_reaches_every_replica_and_the_job_ends_as_the_driver_does() {
    let test = Test::start();
    let script = r#"
        while read -r host _; do
            echo hello | ssh "root@$host" 'echo "heard $(cat) in $(hostname)"; sleep 1000 >/dev/null 2>&1 &'
        done <"$MUSTER_HOSTFILE"
        ssh script-1 'echo "giving up in $(hostname)" >&2; exit 7'"#;
    test.write("drive.sh", script);
    let spec =
        "{command: [sh, drive.sh], replicas: 2, launcher: {type: Driver}, failurePolicy: {maxRestarts: 0}}";
    let job = test.submit(test.share(Manifest::new("script", spec), "/workspace").across_nodes());

    let failure = &job.reaches("Failed")["failures"][0];
    assert_eq!([&failure["replica"], &failure["exitCode"]], [0, 7]);
    assert!(text(&failure["message"]).contains("giving up in script-1"));
    assert_eq!(job.printed("heard "), ["hello in script-0", "hello in script-1"]);
    wait_until("both pods to end", || job.pods().iter().all(|pod| pod["status"]["phase"] == "Failed"));
}
