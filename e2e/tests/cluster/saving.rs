//! Real PyTorch with DataLoader workers saves when it is stopped. The MPIs' turn is in the frameworks' suite.

use crate::support::{Job, Manifest, Test, name};

/// A job of two ranks that runs `saving.py`.
fn saver(test: &Test, name: &str, spec: &str) -> Manifest {
    test.write("saving.py", include_str!("saving.py"));
    test.share(Manifest::new(name, spec).with("workingDir: /shared"), "/shared").environment("torch")
}

#[track_caller]
fn assert_saves_on(job: &Job, stop: impl FnOnce()) {
    job.noted(2, "up");
    stop();
    job.noted(2, "saved");
    let mut notes = job.notes();
    notes.retain(|note| note.starts_with("saved"));
    assert_eq!(notes, ["saved 0 after 1", "saved 1 after 1"]);
}

#[test]
fn python_saves_on_suspend() {
    let test = Test::start();
    let job = test.submit(saver(&test, "plain", "{command: [python, saving.py, fork], replicas: 2}"));
    assert_saves_on(&job, || job.patch("spec: {suspend: true}"));
}

#[test]
fn a_pipeline_in_a_shell_saves_on_eviction() {
    let test = Test::start();
    let spec =
        "{command: [sh, -c, 'cd /shared && python saving.py forkserver | tee -a log.$RANK'], replicas: 2}";
    let job = test.submit(saver(&test, "piped", spec));
    assert_saves_on(&job, || {
        job.reaches("Running");
        let pod = &job.pods()[1];
        test.evict(name(pod));
    });
    job.wait("the replacement", |status| status["failures"][0]["downSeconds"].is_number());
    assert!(std::fs::read_to_string(test.folder.join("log.0")).unwrap().contains("saved 0\n"));
}

#[test]
fn a_script_that_passes_sigterm_on_saves_at_the_deadline() {
    let test = Test::start();
    let spec =
        "{command: [bash, -c, 'trap \"kill %1\" TERM; python saving.py spawn & wait; wait'], replicas: 2}";
    let job = test.submit(saver(&test, "trapped", spec));
    assert_saves_on(&job, || job.patch("spec: {activeDeadlineSeconds: 1}"));
}

#[test]
fn ranks_that_the_program_starts_save_too() {
    let test = Test::start();
    for how in ["own-ranks", "own-ranks-and-a-handler"] {
        let spec = format!(
            "{{command: [python, saving.py, {how}], launcher: {{type: PerPod, processesPerReplica: 2}}}}"
        );
        let job = test.submit(saver(&test, how, &spec));
        assert_saves_on(&job, || job.patch("spec: {suspend: true}"));
    }
}
