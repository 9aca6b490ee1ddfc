//! `checkpoints.pattern` under `muster run`, with real agents.

use crate::support::{Folder, Ran, job};

/// Takes two steps from the checkpoint that it is given, saving after each, and fails until it has reached 6.
/// The file `broken` names the checkpoints that it cannot load once it has reached 4.
const TRAINER: &str = r#"
echo "rank $RANK has [$*] and [$MUSTER_CHECKPOINT]" >>starts$RANK
step=${2##*-}
[ -e ckpt/step-4 ] && grep -qx "$step" broken && exit 1
for _ in 1 2; do
  step=$((step + 1))
  echo "step $step loss 1"
  touch ckpt/step-$step ckpt/step-$((step + 1)).tmp
done
echo >>ended$RANK
until [ "$(cat ended0)" = "$(cat ended1)" ] && [ -s ended0 ] && [ -s ended1 ]; do sleep 0.05; done
[ $step -ge 6 ] || exit 1
"#;

/// The run, and the step that each start was given.
fn starts(broken: &str, policy: &str) -> (Ran, Vec<String>) {
    let folder = Folder::with(job(&format!(
        "command: [sh, train.sh]
checkpoints: {{pattern: 'ckpt/step-*', resumeArgs: [--resume, $(MUSTER_CHECKPOINT)]}}
replicas: 2
failurePolicy: {policy}"
    )));
    folder.write("train.sh", TRAINER);
    folder.write("broken", broken);
    folder.write("ckpt/other", "");
    let ran = folder.muster("run -f job.yaml");
    assert_eq!(folder.read("starts0").replace("rank 0", "rank 1"), folder.read("starts1"), "{}", ran.err);
    let given = |line: &str| {
        let step = line.trim_end_matches(']').rsplit(['-', '[']).next().unwrap().to_owned();
        let path = format!("ckpt/step-{step}");
        let expected =
            if step.is_empty() { "[] and []".into() } else { format!("[--resume {path}] and [{path}]") };
        assert_eq!(line, format!("rank 0 has {expected}"));
        step
    };
    (ran, folder.read("starts0").lines().map(given).collect())
}

#[test]
fn each_start_resumes_from_the_highest_match_and_a_second_crash_after_steps_keeps_the_pods() {
    let (ran, steps) = starts("none", "{}");
    assert_eq!((ran.code, steps.join(" ")), (Some(0), " 2 4".into()));
    assert_eq!(ran.err.matches("[replica 0] muster: restarting in place").count(), 2, "{}", ran.err);
}

#[test]
fn a_start_that_fails_before_its_first_step_makes_the_next_go_back_but_at_most_twice() {
    for strategy in ["InPlace", "Recreate"] {
        let policy = format!("{{maxRestarts: 6, restartStrategy: {strategy}}}");
        let (ran, steps) = starts("4", &policy);
        assert_eq!((ran.code, steps.join(" ")), (Some(0), " 2 4 3 5".into()), "{strategy}");
    }
    let (ran, steps) = starts("2\n3\n4\n", "{maxRestarts: 5}");
    assert_eq!((ran.code, steps.join(" ")), (Some(1), " 2 4 3 2 2".into()));
}
