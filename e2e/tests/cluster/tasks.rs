//! Follows the manual's quick start and tasks, with the files and the commands that their pages show.
//!
//! The cluster can pull nothing, so each image becomes the base image, and one more `-f` mounts Python in it.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::support::cluster::{self, ROOT};
use crate::support::command_line::{MUSTER, Running, muster, start_exactly};
use crate::support::page::{Page, file_name, split};
use crate::support::{BASE_IMAGE, Job, Manifest, Ran, Test, items, name, variable, wait_for, wait_until};

const IMAGES: [&str; 4] = ["pytorch/pytorch", "tensorflow/tensorflow", "python:3.12", "busybox"];

/// Someone at a shell, in a folder with the page's files, whose kubeconfig names the test's namespace.
struct Reader<'a> {
    test: &'a Test,
    page: Page,
}

impl<'a> Reader<'a> {
    fn of(test: &'a Test, page: &str) -> Self {
        let reader = Self { test, page: Page::read(page) };
        for (file, content) in &reader.page.files {
            test.write(&format!("project/{file}"), &adapt(content));
        }
        let config = cluster::run(&["kubectl", "config", "view", "--minify", "--flatten", "-o", "json"]);
        let mut config: Value = serde_json::from_str(&config).unwrap();
        config["contexts"][0]["context"]["namespace"] = test.namespace.as_str().into();
        test.write("kubeconfig", &config.to_string());
        reader.lay_over("environment.json", &torch());
        reader
    }

    /// Writes a file that holds only this job's spec.
    fn lay_over(&self, file: &str, job: &Manifest) {
        self.test.write(file, &json!({"spec": job.0["spec"]}).to_string());
    }

    fn copy_digits_to(&self, folder: &str) {
        let script = fs::read_to_string(format!("{ROOT}/examples/digits.py")).unwrap();
        self.test.write(&format!("{folder}/digits.py"), &script);
    }

    fn shell(&self, script: &str) -> Running {
        let programs = Path::new(MUSTER).parent().unwrap().display();
        let prelude = format!(
            "export KUBECONFIG=$PWD/kubeconfig PATH={programs}:{}/bin:$PATH WANDB_API_KEY=unused; cd project",
            environment("clients")
        );
        start_exactly(
            self.test,
            &["bash", "-euo", "pipefail", "-c", &format!("{prelude}\n{}", adapt(script))],
        )
    }

    /// Runs the page's next commands, which must exit with this code and print these phrases.
    #[track_caller]
    fn exits(&mut self, code: i32, words: &str, phrases: &[&str]) -> Ran {
        let step = self.page.take(words);
        let ran = self.shell(&step.script).exits(code);
        println!("$ {}\n{}{}", step.script, ran.err, ran.out);
        step.printed(ran, phrases)
    }

    #[track_caller]
    fn run(&mut self, words: &str, phrases: &[&str]) -> Ran {
        self.exits(0, words, phrases)
    }
}

fn adapt(text: &str) -> String {
    let text = text.replace(" --code . ", " -f ../environment.json --code . ");
    let text = text.replace(" --code .\n", " -f ../environment.json --code .\n");
    IMAGES.iter().fold(text, |text, image| text.replace(image, BASE_IMAGE))
}

fn torch() -> Manifest {
    Manifest::new("any", "{}").environment("torch")
}

fn environment(name: &str) -> String {
    format!("{}/{name}", cluster::script("environments", &["folder"], "").unwrap().trim())
}

/// Offers the test's folder `volume` to the claim `checkpoints`.
fn offer_volume(test: &mut Test) {
    let namespace = test.namespace.clone();
    test.afterwards(&["kubectl", "delete", "persistentvolume", &namespace, "--wait=false"]);
    let spec = json!({
        "accessModes": ["ReadWriteMany"],
        "capacity": {"storage": "10Gi"},
        "claimRef": {"namespace": namespace, "name": "checkpoints"},
        "hostPath": {"path": test.folder.join("volume"), "type": "DirectoryOrCreate"},
    });
    test.apply(json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": namespace}, "spec": spec}));
}

#[track_caller]
fn prints(job: &Job, words: &str) {
    wait_until(words, || job.logs().contains(words));
}

#[test]
fn quick_start() {
    let test = Test::start();
    let mut reader = Reader::of(&test, "quick-start");
    // The suite has its own cluster, so this does the rest of what the demo does.
    reader.page.take("make demo");
    reader.page.take("e2e/cluster exec");
    reader.lay_over("project/dist/demo.yaml", &torch());
    reader.copy_digits_to("project/examples");
    // Two ranks reach the same loss as four, in half the time.
    let halved = Manifest::example("digits").environment("torch").with("launcher: {processesPerReplica: 1}");
    test.submit(halved).succeeds();

    reader
        .run("kubectl get tj", &["Succeeded", "4 GPU", "100%", "0.0549", "[rank 0] epoch 1/20 loss 1.6670"]);
    reader.run("muster submit", &["second"]);
    let job = test.job("second");
    job.wait("some progress", |status| status["training"]["step"].is_u64());
    reader.run("kubectl delete pod", &["deleted"]);
    job.says("Running again");
    reader.run("muster status", &["second  Running", "0 of 3 charged, 1 free (run 1, attempt 1)"]);
    reader.page.take("e2e/cluster down");
}

#[test]
fn the_counters_move_as_the_concepts_page_says() {
    let test = Test::start();
    let page = fs::read_to_string(format!("{ROOT}/docs/concepts.md")).unwrap();
    let table = page.lines().skip_while(|line| !line.starts_with("| For example")).skip(2);
    let mut rows = table.take_while(|line| line.starts_with('|'));
    let script = "note start; [ $MUSTER_RUN$MUSTER_RESTARTS$RANK != 101 ] || { await crash; exit 1; }; await go$MUSTER_RUN";
    let job = test.submit(test.scripted("job", script, "replicas: 2"));
    let mut starts = 0;
    let mut agrees_with_the_next_row = || {
        starts += 1;
        job.noted(2 * starts, "start");
        let row = rows.next().unwrap();
        let shown = Vec::from_iter(
            row.split('|').filter_map(|cell| cell.trim_matches([' ', '*']).parse::<u64>().ok()),
        );
        job.wait(row, |status| {
            let counters = ["run", "attempt", "restarts", "disruptions"].map(|counter| &status[counter]);
            status["phase"] == "Running" && json!(counters) == json!(shown)
        });
    };

    agrees_with_the_next_row();
    test.write("crash", "");
    agrees_with_the_next_row();
    test.kubectl(&["delete", "pod", name(&job.pods()[0])]);
    agrees_with_the_next_row();
    muster(&test, "restart job", 0);
    agrees_with_the_next_row();
    test.write("go1", "");
    job.reaches("Succeeded");
    muster(&test, "restart job", 0);
    agrees_with_the_next_row();
    assert_eq!(rows.next(), None);
}

#[test]
fn run_your_code() {
    let test = Test::start();
    let mut reader = Reader::of(&test, "tasks/run-your-code");
    reader.copy_digits_to("project");

    reader.run("muster validate", &["1 valid job", "[rank 1] python digits.py --epochs 5 --lr 0.1"]);
    let ran =
        reader.run("muster submit", &["digits-", "[rank 0] rank 0 of 2", "[rank 0] epoch 5/5 loss 0.1831"]);

    assert_eq!(ran.out.matches("Requirement already satisfied: scikit-learn").count(), 2, "{ran:?}");
}

#[test]
fn checkpoint_and_resume() {
    let mut test = Test::start();
    offer_volume(&mut test);
    let mut reader = Reader::of(&test, "tasks/checkpoint");
    reader.copy_digits_to("project");
    let job = test.job("digits");

    reader.run("muster submit", &["persistentvolumeclaim/checkpoints created"]);
    prints(&job, "epoch 1/20");
    reader.run("muster suspend", &[]);
    wait_until("its pods to go", || job.pods().is_empty());
    // The last loss is that of the quick start's job, which nothing interrupts.
    let resumed = reader.run("muster resume", &["[rank 0] resumed after epoch", "epoch 20/20 loss 0.0549"]);

    assert!(!resumed.out.contains("epoch 1/20"), "{resumed:?}");
    assert!(test.folder.join("volume/digits/digits.pt").exists());
    let kept = fs::read_to_string(test.folder.join("volume/logs/digits/run-1/start-1/rank-0.log")).unwrap();
    assert!(kept.contains("epoch 1/20"), "{kept}");
}

#[test]
fn watch_progress() {
    let test = Test::start();
    let mut reader = Reader::of(&test, "tasks/watch-progress");

    reader.run("muster submit", &["toy"]);
    test.job("toy").wait("an estimate and a curve", |status| {
        status["training"]["eta"].is_string() && items(&status["training"]["curve"]).len() > 1
    });

    reader.run("kubectl get tj", &["Running", "PROGRESS   ETA", "%"]);
    reader.run("muster status", &["toy  Running", "val_loss, best 0."]);
    let ran = reader.run("muster list", &["VAL_LOSS"]);
    let value: f64 = ran.out.lines().last().unwrap().parse().unwrap();
    assert!((0.13..0.33).contains(&value), "{value}");
}

#[test]
fn debug_a_crash_and_a_hang() {
    let test = Test::start();
    let mut reader = Reader::of(&test, "tasks/debug");

    reader.run("--name crash", &[]);
    test.job("crash").reaches("Failed");
    let phrases =
        ["rank 2 (replica 2 on ", "exited with code 1", "[rank 2] [rank2]: ValueError: shard 7 is corrupt"];
    let ran = reader.run("logs --failed", &phrases);
    assert!(!ran.out.contains("[rank 0]"), "{ran:?}");

    reader.run("--name hang", &[]);
    let job = test.job("hang");
    job.reaches("Running");
    wait_until("the last step", || job.printed("step 2").len() == 3);
    reader.run("muster stacks", &["rank 2\n  read_batch (train.py:13)\n", "ranks 0-1\n  all_reduce"]);
    reader.run("muster exec", &["rank 2 in /muster/code"]);
    reader.run("afterSeconds", &[]);
    job.reaches("Failed");
    reader.run("muster status", &["the suspect is rank 2 on ", "in read_batch (train.py:13)"]);
}

#[test]
fn survive_spot_nodes() {
    let mut test = Test::start();
    offer_volume(&mut test);
    let blocks = split(&Path::new(ROOT).join("docs/tasks/checkpoint.md")).1;
    test.apply(&blocks.iter().find(|(_, block)| file_name(block) == Some("claim.yaml")).unwrap().1);
    let mut reader = Reader::of(&test, "tasks/spot-nodes");
    let job = test.job("spot");

    reader.run("muster submit", &[]);
    prints(&job, "step 1/100");
    assert_eq!(job.pods()[1]["spec"]["terminationGracePeriodSeconds"], 90);
    let phrases = ["[rank 0] step 100/100", "0 of 3 charged, 1 free (run 1, attempt 1)"];
    let ran = reader.run("kubectl delete pod", &phrases);

    assert_eq!(ran.out.matches("[rank 0] starting after step").count(), 2, "{ran:?}");
    assert_eq!(ran.out.matches("[rank 0] step ").count(), 100, "a step was lost or done twice: {ran:?}");
}

#[test]
fn sweep() {
    let test = Test::start();
    let mut reader = Reader::of(&test, "tasks/sweep");

    reader.run("--sweep", &["rates"]);
    reader.run(
        "muster status",
        &["rates  Succeeded", "The best of all 3 combinations is rates-3, with val_loss 0.000218"],
    );
    reader.run("sweep.yaml", &["search"]);

    let status: Value =
        serde_json::from_str(&test.kubectl(&["get", "tsw", "search", "-ojsonpath={.status}"])).unwrap();
    let trials = items(&status["trials"]);
    let highest_rate =
        trials.iter().filter_map(|trial| trial["parameters"]["lr"].as_f64()).fold(0.0, f64::max);
    assert_eq!((trials.len(), &status["best"]["parameters"]["lr"]), (6, &json!(highest_rate)), "{status}");
    assert!(trials.iter().any(|trial| trial["state"] == "Stopped"), "{status}");
}

#[test]
fn use_tensorboard_and_wandb() {
    let test = Test::start();
    let mut reader = Reader::of(&test, "tasks/tensorboard-wandb");
    let clients = environment("clients");
    let installed = torch().environment("clients").with(&format!(
        "env: [{{name: PYTHONPATH, value: {clients}/lib/python3.11/site-packages}},
               {{name: WANDB_MODE, value: offline}}, {{name: WANDB_ERROR_REPORTING, value: 'false'}}]"
    ));

    let sidecar = format!("{{name: tensorboard, volumeMounts: [{{name: clients, mountPath: {clients}}}]}}");
    let with_sidecar =
        installed.clone().with(&format!("podTemplate: {{spec: {{initContainers: [{sidecar}]}}}}"));
    reader.lay_over("environment.json", &with_sidecar);
    reader.run("--name board", &[]);
    let step = reader.page.take("port-forward");
    let forwarder = reader.shell(&step.script);
    forwarder.prints("Forwarding from");
    let url = "http://127.0.0.1:6006/data/plugin/scalars/scalars?run=.&tag=loss";
    let first_point = wait_for("TensorBoard to have the loss", || {
        let answer = cluster::script("cluster", &["exec", "busybox", "wget", "-qO-", url], "").ok()?;
        serde_json::from_str::<Vec<(f64, u64, f64)>>(&answer).ok()?.first().copied()
    });
    assert_eq!((first_point.1, first_point.2), (1, 1.0));
    test.kubectl(&["delete", "tj", "board"]);
    forwarder.ends();

    reader.lay_over("environment.json", &installed);
    let ran = reader.run("--name report", &["[rank 0] reporting as report-"]).says("loss 0.1");
    ran.says(&format!("reporting as {}", variable(&test.job("report").pods()[0], "MUSTER_RUN_ID")[0]));
}

#[test]
fn submit_from_python() {
    let test = Test::start();
    let mut reader = Reader::of(&test, "tasks/python");

    reader.run("python submit.py", &["[rank 0] training with --lr 0.1", "[rank 1] training with --lr 0.1"]);
    reader.exits(1, "sed", &[r#"strict decoding error: unknown field \"spec.replica\""#]);
    assert_eq!(test.kubectl(&["get", "tj", "-oname"]).lines().count(), 1);

    let lax = r#"sed 's/"replicas"/"replica"/; s/, field_validation="Strict"//' submit.py | python -"#;
    let job = test.job(reader.shell(lax).exits(0).out.trim());
    assert_eq!(job.succeeds().pods().len(), 1);
}
