//! Scripts of Transformers and Lightning that know nothing of stops or restarts lose no step to them.

use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};

use serde_json::json;

use crate::support::cluster::script;
use crate::support::command_line::{MUSTER, muster, start_exactly};
use crate::support::{Job, Manifest, Test, name, text, wait_for, wait_until};

/// Ranks and standbys that all load Transformers at once on two cores can take longer than a test waits.
fn take_turn() -> MutexGuard<'static, ()> {
    static TURNS: Mutex<()> = Mutex::new(());
    TURNS.lock().unwrap_or_else(PoisonError::into_inner)
}

fn manifest(test: &Test, name: &str, spec: &str) -> Manifest {
    test.write("transformers_job.py", include_str!("stock_transformers.py"));
    test.write("lightning_job.py", include_str!("stock_lightning.py"));
    let common = format!(
        "{{workingDir: /shared, command: [python, transformers_job.py], replicas: 2, hyperparameters:
          {{output_dir: {name}, max_steps: 400, per_device_train_batch_size: 4, gradient_accumulation_steps: 2,
            dataloader_num_workers: 1, learning_rate: 0.01, save_steps: 100, save_total_limit: 1}}}}"
    );
    test.share(Manifest::new(name, &common).with(spec), "/shared").environment("libraries")
}

/// Each step's number and start.
fn steps(job: &Job) -> Vec<(u32, u32)> {
    let step = |note: &String| {
        let (step, start) = note.strip_prefix("step ")?.split_once(" in start ")?;
        Some((step.parse().ok()?, start.parse().ok()?))
    };
    job.notes().iter().filter_map(step).collect()
}

fn weights(job: &Job) -> Vec<String> {
    job.notes().into_iter().filter(|note| note.starts_with("weights")).collect()
}

fn mean_loss(job: &Job) -> f64 {
    job.notes().iter().rev().find_map(|note| note.strip_prefix("loss ")?.parse().ok()).unwrap()
}

#[track_caller]
fn await_steps(job: &Job, start: u32) {
    wait_until("three steps in that start", || steps(job).iter().filter(|step| step.1 == start).count() >= 3);
}

#[track_caller]
fn assert_no_step_twice(job: &Job) {
    let steps = steps(job);
    assert!(steps.iter().map(|step| step.0).eq(1..=steps.len() as u32), "{steps:?}");
}

fn evict_and_suspend(test: &Test, job: &Job) {
    await_steps(job, 0);
    let pod = &job.pods()[1];
    test.evict(name(pod));
    await_steps(job, 1);
    job.patch("spec: {suspend: true}");
    job.lets_go();
    job.patch("spec: {suspend: false}");
    await_steps(job, 2);
}

fn entries(folder: &Path) -> Vec<String> {
    let names =
        std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let mut names = Vec::from_iter(names);
    names.sort();
    names
}

#[test]
fn transformers_ends_with_the_weights_of_an_undisturbed_run() {
    let (_turn, test) = (take_turn(), Test::start());
    test.write("calm.hurry", "");
    let calm = test.submit(manifest(&test, "calm", "{}"));
    let expected = weights(calm.succeeds());
    assert_eq!(expected.len(), 1);
    for program in ["python", "torchrun"] {
        let job =
            test.submit(manifest(&test, program, &format!("command: [{program}, transformers_job.py]")));
        evict_and_suspend(&test, &job);
        test.write(&format!("{program}.hurry"), "");
        let status = job.reaches("Succeeded");
        assert_no_step_twice(&job);
        assert_eq!((weights(&job), &status["restarts"]), (expected.clone(), &json!(0)), "{program}");
        let last = json!({"path": format!("/shared/{program}/checkpoint-400"), "step": 400});
        assert_eq!(status["training"]["checkpoint"], last);
        let (loss, expected) = (mean_loss(&job), mean_loss(&calm));
        assert!((loss / expected - 1.0).abs() < 1e-4, "{loss} and {expected}");
        assert_eq!(entries(&test.folder.join(program)), ["checkpoint-400"]);
    }
}

#[test]
fn a_crash_restarts_warm_in_the_same_pods_and_a_resize_loses_no_step() {
    let (_turn, test) = (take_turn(), Test::start());
    // It saves only because of the last argument.
    let spec = "{elastic: {minReplicas: 1}, hyperparameters:
        {max_steps: 100000, save_strategy: 'no', enable_jit_checkpoint: true}}";
    let job = test.submit(manifest(&test, "job", spec));
    await_steps(&job, 0);
    muster(&test, "resize job 1", 0);
    await_steps(&job, 1);
    assert_no_step_twice(&job);
    assert!(weights(&job).is_empty(), "the script went on after its stop");

    let saved = steps(&job).iter().rfind(|step| step.1 == 0).unwrap().0;
    let status = job.wait("a standby", |status| status["training"]["standbys"] == "Ready");
    assert_eq!(status["training"]["checkpoint"]["step"], saved);
    assert!(muster(&test, "status job", 0).out.contains("Next start warm"));
    let stacks = muster(&test, "stacks job", 0).out;
    assert!(stacks.contains("transformers_job.py") && !stacks.contains("standby.py"), "{stacks}");

    let pod = job.pods().into_iter().find(|pod| pod["metadata"]["deletionTimestamp"].is_null()).unwrap();
    let standby =
        "for p in /proc/[0-9]*; do grep -qs MUSTER_STANDB[Y]= $p/environ && echo ${p#/proc/}; done; true";
    let in_pod =
        |script: &str| test.kubectl(&["exec", name(&pod), "-c", "trainer", "--", "bash", "-c", script]);
    let standby = in_pod(standby).trim().to_owned();
    in_pod(&format!("for p in $(cat /proc/1/task/*/children); do [ $p = {standby} ] || kill -KILL $p; done"));
    await_steps(&job, 2);
    assert_eq!(steps(&job).iter().find(|step| step.1 == 2).unwrap().0, saved + 1);
    // Only a process that has been released has this as its input.
    assert_eq!(in_pod(&format!("readlink /proc/{standby}/fd/0")).trim(), "/dev/null");
}

#[test]
fn a_spare_has_done_its_imports_and_the_status_says_what_each_failure_lost() {
    let (_turn, test) = (take_turn(), Test::start());
    let spec = "{failurePolicy: {spares: 1}, env: [{name: CRASH, value: 1 1 0 127}],
        hyperparameters: {max_steps: 100000, save_steps: 120, dataloader_num_workers: 0}}";
    let job = test.submit(manifest(&test, "job", spec));
    let spare = wait_for("a spare", || {
        job.pods().into_iter().find(|pod| pod["metadata"]["labels"]["muster.dev/spare"].is_string())
    });
    let in_spare = |script: &str| {
        test.try_kubectl(&["exec", name(&spare), "-c", "trainer", "--", "bash", "-c", script], "").ok()
    };
    let standby = wait_for("the spare's standby to have PyTorch", || {
        in_spare("grep -l libtorch_cpu /proc/[0-9]*/maps")?.split('/').nth(2).map(String::from)
    });
    let replica = job.pods().into_iter().find(|pod| pod["metadata"]["labels"]["muster.dev/replica"] == "1");
    test.evict(name(&replica.unwrap()));
    await_steps(&job, 1);
    assert_no_step_twice(&job);
    assert_eq!(in_spare(&format!("readlink /proc/{standby}/fd/0")).unwrap().trim(), "/dev/null");
    let shown = muster(&test, "exec job --rank 1 -- env", 0).out;
    assert!(
        ["RANK=1", "MUSTER_RESTARTS=1"].iter().all(|it| shown.lines().any(|line| line == *it)),
        "{shown}"
    );

    test.write("job.hurry", "");
    wait_until("step 80", || steps(&job).len() >= 80);
    std::fs::remove_file(test.folder.join("job.hurry")).unwrap();
    let status =
        job.wait("the step after the crash's", |status| status["training"]["step"].as_u64() > Some(127));
    let [eviction, crash] = [0, 1].map(|index| &status["failures"][index]);
    assert_eq!((&eviction["remedy"], &eviction["lostSteps"]), (&json!("Spare"), &json!(0)));
    // A bar does not show every step.
    assert!((5..=7).contains(&crash["lostSteps"].as_u64().unwrap()), "{crash}");
    assert!(
        eviction["lostSeconds"].as_u64() >= eviction["downSeconds"].as_u64().or(Some(u64::MAX)),
        "{eviction}"
    );
}

#[test]
fn a_fold_resumes_from_no_other_folds_checkpoint_nor_a_job_from_another_jobs() {
    let (_turn, test) = (take_turn(), Test::start());
    let run = |name: &str, crash: &str| {
        test.write(&format!("{name}.hurry"), "");
        let skips = if name.starts_with("skips") { "{name: SKIPS, value: '1'}" } else { "" };
        let spec = format!(
            "{{replicas: 1, env: [{{name: FOLDS, value: '2'}}, {{name: CRASH, value: '{crash}'}}, {skips}],
              hyperparameters: {{output_dir: all, max_steps: 10, save_steps: 4, save_total_limit: 9}}}}"
        );
        let job = test.submit(manifest(&test, name, &spec));
        job.reaches("Succeeded");
        let again = steps(&job).into_iter().filter(|step| step.1 == 1).map(|step| step.0);
        let weights = weights(&job);
        (Vec::from_iter(again), weights[weights.len() - 2..].to_vec())
    };
    let (_, expected) = run("calm", "never");
    // The first fold is whole, and takes no further step. The second had saved nothing.
    assert_eq!(run("early", "0 0 1 2"), (Vec::from_iter(1..=10), expected.clone()));
    // Its second fold is now its first call, with as many samples.
    assert_eq!(run("skips-early", "0 0 1 2"), (Vec::from_iter(1..=10), expected.clone()));
    assert_eq!(run("skips-late", "0 0 1 6"), (Vec::from_iter(5..=10), expected.clone()));
    // The folder has the checkpoints of the job before, and none of this one's.
    assert_eq!(run("first", "0 0 0 2"), (Vec::from_iter((1..=10).chain(1..=10)), expected));
}

#[test]
fn a_checkpoint_that_one_pod_cannot_see_is_not_resumed_and_a_tight_limit_allows_no_standby() {
    let (_turn, test) = (take_turn(), Test::start());
    let spec = "{env: [{name: CRASH, value: 0 1 0 7}], resources: {limits: {memory: 900Mi}},
        hyperparameters: {output_dir: /tmp/out, save_steps: 2, dataloader_num_workers: 0}}";
    let job = test.submit(manifest(&test, "job", spec));
    await_steps(&job, 1);
    assert_eq!(steps(&job).iter().find(|step| step.1 == 1), Some(&(1, 1)));
    assert!(job.logs().contains("not all ranks can see /tmp/out/checkpoint-6"));
    let status = job.wait("word of standbys", |status| status["training"]["standbys"].is_string());
    assert_eq!((text(&status["training"]["standbys"]), &status["restarts"]), ("LowMemory", &json!(1)));
}

#[test]
fn twenty_kills_amid_saves_leave_a_whole_checkpoint_each_time() {
    let (_turn, test) = (take_turn(), Test::start());
    let run = |name: &str, kills: u32| {
        test.write(&format!("{name}.hurry"), "");
        // Most of its time goes on saving. With no operator, every restart is in place.
        let spec = format!(
            "{{replicas: 1, launcher: {{processesPerReplica: 2}}, env: [{{name: KILLS, value: '{kills}'}}],
              failurePolicy: {{maxRestarts: 99}}, hyperparameters: {{max_steps: 150, save_steps: 1, dataloader_num_workers: 0}}}}"
        );
        test.write("job.json", &manifest(&test, name, &spec).to_string());
        let path = format!("PATH={}/libraries/bin", script("environments", &["folder"], "").unwrap().trim());
        let running = start_exactly(&test, &["env", &path, MUSTER, "run", "-f", "job.json"]);
        let job = test.job(name);
        (0..=kills)
            .for_each(|start| wait_until("a start", || steps(&job).iter().any(|step| step.1 >= start)));
        let ran = running.exits(0);
        (job, ran.out + &ran.err)
    };
    let ((calm, _), (job, log)) = (run("calm", 0), run("killed", 20));
    assert_eq!(weights(&job), weights(&calm));
    let steps = steps(&job);
    assert_eq!(steps.last(), Some(&(150, 20)), "a start failed by itself: {log}");
    // Rank 0 may be a step ahead of a rank that is killed in its save.
    assert!(steps.windows(2).all(|pair| pair[1].0 + 1 >= pair[0].0), "{steps:?}");
    assert!(log.contains("was never finished"), "no kill came during a save: {log}");
    let torn = entries(&test.folder.join("killed")).into_iter().filter(|name| name.starts_with("_torn"));
    assert_eq!(torn.count(), 1);
}

#[test]
fn a_script_that_stops_itself_on_sigterm_is_not_taken_to_have_finished() {
    let (_turn, test) = (take_turn(), Test::start());
    let spec = "{replicas: 1, env: [{name: HANDLES, value: '1'}], hyperparameters: {max_steps: 100}}";
    let job = test.submit(manifest(&test, "job", spec));
    await_steps(&job, 0);
    job.patch("spec: {suspend: true}");
    job.lets_go();
    assert_eq!(weights(&job).len(), 1, "the script goes on after its own stop");
    test.write("job.hurry", "");
    job.patch("spec: {suspend: false}");
    job.reaches("Succeeded");
    assert_no_step_twice(&job);
    assert_eq!(steps(&job).last(), Some(&(100, 1)));
}

#[test]
fn lightning_does_no_step_twice() {
    let (_turn, test) = (take_turn(), Test::start());
    for program in ["python", "torchrun"] {
        let spec = format!("command: [{program}, lightning_job.py]");
        let job = test.submit(manifest(&test, program, &spec));
        evict_and_suspend(&test, &job);
        job.patch("spec: {suspend: true}");
        job.lets_go();
        assert_no_step_twice(&job);
        assert_eq!(job.status()["restarts"], 0);
        let saved = entries(&test.folder.join(program).join("lightning_logs/version_0/checkpoints"));
        assert!(saved.iter().filter(|file| file.starts_with("muster-")).count() <= 1, "{saved:?}");
    }
}
