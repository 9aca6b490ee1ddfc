//! What `muster submit` would create. The cluster tests show it being created.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::Command;
use std::sync::mpsc;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use flate2::read::GzDecoder;
use k8s_openapi::ByteString;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::cluster::served_by;
use crate::support::{Folder, Ran, job, wait_until};

const SUBMIT: &str = "submit --dry-run --image i --code project -- python train.py";

fn objects(ran: &Ran) -> Vec<Value> {
    serde_saphyr::from_multiple(&ran.out).unwrap()
}

fn submitted(folder: &Folder, arguments: &str) -> Value {
    objects(&folder.muster(&format!("submit --dry-run {arguments}")).exits(0)).pop().unwrap()
}

fn archive(ran: &Ran) -> Vec<u8> {
    let parts = objects(ran).into_iter().filter(|object| object["kind"] == "Secret");
    parts
        .flat_map(|secret| serde_json::from_value::<ByteString>(secret["data"]["archive"].clone()).unwrap().0)
        .collect()
}

/// Each entry's path, with the target of a link or a star for a program.
fn packed(ran: &Ran) -> Vec<String> {
    let bytes = archive(ran);
    let mut archive = tar::Archive::new(GzDecoder::new(&bytes[..]));
    let entries = archive.entries().unwrap().map(Result::unwrap).map(|entry| {
        let is_program = entry.header().entry_type().is_file() && entry.header().mode().unwrap() & 0o100 != 0;
        let target = entry.link_name().unwrap().map(|target| format!(">{}", target.display()));
        format!(
            "{}{}",
            entry.path().unwrap().display(),
            target.unwrap_or(if is_program { "*" } else { "" }.into())
        )
    });
    entries.collect()
}

fn project(files: &str) -> Folder {
    let folder = Folder::new();
    files.split_whitespace().for_each(|file| folder.write(&format!("project/{file}"), file));
    folder
}

fn noise(bytes: usize) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(1);
    std::iter::repeat_with(|| random.u8(..)).take(bytes).collect()
}

#[test]
fn flags_alone_make_a_job_with_a_fresh_name() {
    let arguments = "--image torch --gpus 8 --replicas 2 --set seed=1 -- python src/My_Train.py --lr 3e-4";
    let [one, other] = [(); 2].map(|()| submitted(&Folder::new(), arguments));
    let expected = json!({
        "image": "torch", "replicas": 2, "accelerator": {"type": "GPU", "count": 8}, "hyperparameters": {"seed": 1},
        "command": ["python", "src/My_Train.py", "--lr", "3e-4"],
    });
    assert_eq!(one["spec"], expected);
    assert!(one["metadata"]["name"].as_str().unwrap().starts_with("my-train-"));
    assert_ne!(one["metadata"], other["metadata"]);
    Folder::new()
        .muster("submit --dry-run --image i --name Big")
        .exits(1)
        .says("metadata.name: must be lower-case");
    let shell = Folder::new().muster("submit --dry-run --image i -- sh -c 'kill $$ $(RANK)'").exits(0).out;
    Folder::new().pipe(&shell, "render -f - -o commands").exits(0).says("sh -c 'kill $$ 0'");
    Folder::new().muster("submit --dry-run -- python a.py").exits(2).says("--image");
}

#[test]
fn later_files_are_laid_over_earlier_ones_and_lists_merge_by_key() {
    let base = "args: [old]\naccelerator: {type: GPU, model: H100}\nenv: [{name: A, value: a}, {name: B, value: $(A)}]\n\
        hyperparameters: {lr: 1, env: [1], opt: {a: 1}}\npodTemplate: {spec: {tolerations: [{key: spot}]}}";
    let folder = Folder::with(job(base));
    let mine = "metadata: {labels: {me: x}}\nspec:\n  env: [{name: C, value: c}, {name: A, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}]\n  \
        hyperparameters: {env: [2], opt: {b: 2}}\n  podTemplate: {spec: {tolerations: [{key: big}]}}";
    folder.write("mine.yaml", mine);
    let job = submitted(
        &folder,
        "-f job.yaml -f mine.yaml --gpus 4 --set lr=null --name exact -n team -- python a.py",
    );
    assert_eq!(job["metadata"], json!({"name": "exact", "namespace": "team", "labels": {"me": "x"}}));
    let expected = json!({
        "image": "train:1", "command": ["python", "a.py"], "accelerator": {"type": "GPU", "model": "H100", "count": 4},
        "env": [{"name": "A", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}, {"name": "B", "value": "$(A)"}, {"name": "C", "value": "c"}],
        "hyperparameters": {"env": [2], "opt": {"a": 1, "b": 2}},
        "podTemplate": {"spec": {"tolerations": [{"key": "spot"}, {"key": "big"}]}},
    });
    assert_eq!(job["spec"], expected);
}

#[test]
fn a_problem_is_placed_in_the_file_that_has_it() {
    let folder = Folder::with(job("env:\n- {name: A, value: a}\n- {name: RANK, value: '0'}\nreplicas: 0"));
    folder.write("mine.yaml", "spec:\n  env:\n  - {name: B, value: 1}\n  comand: [a]");
    let ran = folder.muster("submit --dry-run -f job.yaml -f mine.yaml").exits(1);
    let places: Vec<_> = ran.err.lines().filter_map(|line| Some(line.split_once(": error")?.0)).collect();
    assert_eq!(places, ["job.yaml:8", "job.yaml:9", "mine.yaml:3", "mine.yaml:4"], "{}", ran.err);

    for (content, words) in [
        ("", "is empty"),
        ("[a]", "no part of"),
        ("kind: PyTorchJob", "convert"),
        ("a: 1\n---\nb: 2", "several"),
        ("a: [", "mine.yaml:"),
    ] {
        folder.write("mine.yaml", content);
        folder.muster("submit --dry-run --image i -f mine.yaml").exits(1).says(words);
    }
}

#[test]
fn a_flag_sets_a_variable_or_a_label_and_answers_for_its_own_mistakes() {
    let folder = Folder::with(job("command: [a]\nreplicas: 2\nenv: [{name: A, value: a}]"));
    let settings = "-f job.yaml --set env.FOO=1 --set metadata.labels.team=x --set metadata.name=mine";
    let job = submitted(&folder, settings);
    assert_eq!(job["metadata"], json!({"name": "mine", "labels": {"team": "x"}}));
    assert_eq!(job["spec"]["env"], json!([{"name": "A", "value": "a"}, {"name": "FOO", "value": "1"}]));
    let sweep = submitted(&folder, &format!("{settings} --sweep lr=1,2"));
    assert_eq!(sweep["spec"]["job"]["metadata"]["labels"], job["metadata"]["labels"]);
    assert_eq!(sweep["spec"]["job"]["spec"]["env"], job["spec"]["env"]);

    let ran = folder.muster("submit --dry-run -f job.yaml --set maxRestarts=0").exits(0);
    assert!(ran.says("spec.failurePolicy.maxRestarts").err.contains("warning"));
    for flag in
        ["--set env.RANK=1", "--set command.0=b", "--set replicas=x", "--replicas 99999", "--set image=null"]
    {
        let ran = folder.muster(&format!("submit --dry-run -f job.yaml {flag}")).exits(1);
        assert!(!ran.says("<flags>: error").err.contains("job.yaml"), "{flag}");
    }
}

#[test]
fn validate_render_and_run_read_parts_of_a_job_as_submit_does() {
    let folder = Folder::with(job("command: [echo]"));
    folder.write("team.yaml", "spec: {image: i, command: [echo], hyperparameters: {a: 1}}");
    folder.write("mine.yaml", "spec:\n  hyperparameters: {b: 2}");
    folder.muster("validate -f team.yaml -f mine.yaml").exits(0).says("1 valid job");
    folder.muster("validate -f mine.yaml").exits(1).says("mine.yaml:1: error: spec.image: is missing");
    folder.muster("render -f team.yaml -f mine.yaml -o commands").exits(0).says("echo --a 1 --b 2");
    folder.pipe("spec: {args: [c]}", "render -f job.yaml -f - -o commands").exits(0).says("echo c");
    folder.muster("run -f team.yaml").exits(0).says("--a 1");
    // The second whole job would hide the first one's faults.
    folder.write("other.yaml", job("replicas: 0"));
    folder.muster("validate -f other.yaml -f job.yaml -f mine.yaml").exits(1).says("other.yaml:6: error");
    folder.muster("validate -f .").exits(1).says("give -f only that job's files");
}

#[test]
fn an_export_is_submitted_as_a_new_job() {
    let metadata = json!({"name": "old", "uid": "u", "resourceVersion": "1", "ownerReferences": [{}], "labels": {"a": "b"}, "annotations": {"muster.dev/restart": "1"}});
    let export = json!({"apiVersion": "muster.dev/v1alpha1", "kind": "TrainingJob", "metadata": metadata, "spec": {"image": "i", "suspend": true}, "status": {"phase": "Failed"}});
    let job = submitted(&Folder::with(export.to_string()), "-f job.yaml --name new");
    assert_eq!(job["spec"], json!({"image": "i"}));
    assert_eq!(
        (&job["metadata"], job.get("status")),
        (&json!({"name": "new", "labels": {"a": "b"}, "annotations": {}}), None)
    );
}

#[test]
fn the_archive_follows_the_ignore_files_and_says_what_else_it_leaves_out() {
    let folder = project(
        "train.py run.sh a.log keep.log data/big pkg/data/__init__.py pkg/tmp.txt pkg/__pycache__/a.pyc notes/a .env \
         .env.prod .env.example conf/public.env .git/HEAD env/pyvenv.cfg gym/env/maze.py",
    );
    let root = folder.0.path().join("project");
    folder.write("project/.gitignore", "\u{feff}*.log\r\n/data/\r\n!.env\r\n");
    folder.write("project/.musterignore", "!keep.log\nnotes\n!conf/public.env\n.*ignore");
    folder.write("project/pkg/.gitignore", "tmp.*");
    fs::create_dir(root.join("empty")).unwrap();
    fs::set_permissions(root.join("run.sh"), Permissions::from_mode(0o755)).unwrap();
    for (link, target) in [
        ("near", "../train.py".into()),
        ("far", root.join("run.sh")),
        ("out", "../..".into()),
        ("lost", "none".into()),
    ] {
        symlink::<std::path::PathBuf, _>(target, root.join("pkg").join(link)).unwrap();
    }
    let ran = folder.muster(SUBMIT).exits(0);
    let expected = ".env.example conf conf/public.env empty gym gym/env gym/env/maze.py keep.log pkg pkg/data \
        pkg/data/__init__.py pkg/far>../run.sh pkg/near>../train.py run.sh* train.py";
    assert_eq!(packed(&ran).join(" "), expected);
    ran.says("secrets: .env, .env.prod\n")
        .says("virtual environments: env\n")
        .says(": .git\n")
        .says("nowhere: pkg/lost, pkg/out\n");
}

#[test]
fn a_list_of_what_to_send_brings_back_no_secret_and_leaves_no_dangling_link() {
    let folder = project("a.py data.bin conf/prod.env conf/.env-test venv/pyvenv.cfg venv/b.py .git/c.py");
    folder.write("project/.musterignore", "*\r!*/\r!*.py\r!conf/*");
    symlink("data.bin", folder.0.path().join("project/link.py")).unwrap();
    assert_eq!(packed(&folder.muster(SUBMIT).exits(0).says("left out: link.py")), ["a.py", "conf"]);
}

#[test]
fn the_rules_of_the_repository_above_count_unless_they_ignore_the_whole_folder() {
    let folder = project("train.py a.ckpt b.tmp");
    folder.write(".gitignore", "*.ckpt");
    assert_eq!(packed(&folder.muster(SUBMIT).exits(0)).len(), 3);
    folder.write(".git/info/exclude", "project/*.tmp");
    assert_eq!(packed(&folder.muster(SUBMIT).exits(0)), ["train.py"]);
    folder.write(".gitignore", "*");
    assert_eq!(packed(&folder.muster(SUBMIT).exits(0)).len(), 3);
}

#[test]
fn a_file_that_git_tracks_is_sent_unless_it_is_a_secret_or_musterignore_names_it() {
    let tracked = "logging_tools.py logs/tracked.py data/a.csv prod.env venv/patch.py";
    let folder =
        project(&format!("{tracked} a.py log.txt logs/run.txt venv/pyvenv.cfg lib/log.py lib/log.out"));
    let git = |within: &str, arguments: &str| {
        let mut git = Command::new("git");
        git.args(arguments.split(' ')).current_dir(folder.0.path().join(within)).env_clear();
        assert!(git.output().unwrap().status.success(), "{arguments}");
    };
    git("", "init");
    git("project", &format!("add {tracked}"));
    git("project/lib", "init");
    git("project/lib", "add log.py");
    folder.write(".gitignore", "log*\n*.env\nproj*");
    folder.write(".musterignore", "*.csv");
    folder.write("project/data/.gitignore", "*");

    let ran = folder.muster(SUBMIT).exits(0).says("secrets: prod.env").says("logs/run.txt");

    let expected = "a.py data lib lib/log.py logging_tools.py logs logs/tracked.py venv venv/patch.py";
    assert_eq!(packed(&ran).join(" "), expected);
    let without_git = Ran::from(folder.command(SUBMIT).env("PATH", "/none").output().unwrap());
    without_git.exits(0).says("for untracked: cannot run git");
}

#[test]
fn the_global_ignore_file_leaves_out_what_git_does_not_track() {
    let folder = project("a.py secret.key tracked.key asked.key token lib/token");
    let git = |arguments: &str| {
        let mut git = Command::new("git");
        git.args(arguments.split(' ')).current_dir(folder.0.path()).env_clear();
        assert!(git.output().unwrap().status.success(), "{arguments}");
    };
    let sent = || packed(&folder.muster(SUBMIT).exits(0)).join(" ");
    folder.write(".config/git/ignore", "*.key\n.gitignore");
    folder.write("project/.gitignore", "!asked.key");
    git("init");
    git("add project/tracked.key");
    assert_eq!(sent(), "a.py asked.key lib lib/token token tracked.key");

    folder.write(".gitconfig", "[include]\npath = more");
    folder.write("more", "[core]\nexcludesFile = ~/my rules");
    folder.write("my rules", "/token\n.gitignore");
    git("init project");
    assert_eq!(sent(), "a.py asked.key lib lib/token secret.key tracked.key");
}

#[test]
fn each_limit_on_a_folder_can_be_reached_and_is_named_when_passed() {
    let many = project(&String::from_iter((0..20_000).map(|index| format!("{}/{index} ", index / 100))));
    many.muster(SUBMIT).exits(0).says("20000 files");
    many.write("project/one-more", "");
    many.muster(SUBMIT).exits(1).says("too large").says("20000 files");

    project(&("d/".repeat(100) + "a")).muster(SUBMIT).exits(0);
    project(&("d/".repeat(101) + "a"))
        .muster(SUBMIT)
        .exits(1)
        .says("in d are nested deeper than the limit of 100");

    let ruled = project("a.py");
    ruled.write(
        "project/.gitignore",
        String::from_iter((0..10_000).map(|index| format!("a?/[a-z]*{index}*/**/b*\n"))),
    );
    ruled.muster(SUBMIT).exits(1).says("project/.gitignore has too many rules with wildcards: the limit is");
}

#[test]
fn the_same_files_give_the_same_bytes_in_parts_that_fit_a_secret() {
    let [one, other] = ["a b/c train.py", "train.py b/c a"].map(project);
    for folder in [&one, &other] {
        folder.write("project/weights", noise(1 << 20));
    }
    fs::File::open(other.0.path().join("project/a")).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
    let [one, other] = [one, other].map(|folder| folder.muster(SUBMIT).exits(0));
    assert!(archive(&one) == archive(&other));
    let [first, second, job] = &objects(&one)[..] else { panic!("not two parts and a job") };
    assert_eq!(
        job["spec"]["code"]["secrets"],
        json!([first["metadata"]["name"], second["metadata"]["name"]])
    );
    assert_eq!(first["immutable"], true);
    Folder::new().pipe(&one.out, "validate -f -").exits(0);
}

#[test]
fn too_much_is_refused_with_the_largest_files() {
    let folder = project("train.py");
    folder.write("project/runs/last.ckpt", noise(5 << 20));
    folder.muster(SUBMIT).exits(1).says("5.0 MiB  runs/last.ckpt").says("on a volume").says("spec.setup");
    // It has no content, and so would take long to read but no room.
    fs::File::create(folder.0.path().join("project/a.bin")).unwrap().set_len(100 << 30).unwrap();
    folder.muster(SUBMIT).exits(1).says("100.0 GiB  a.bin\n    5.0 MiB  runs/last.ckpt");
    project(".env").muster(SUBMIT).exits(1).says("no file to send");
    Folder::new().muster(SUBMIT).exits(1).says("cannot read project");
}

#[test]
fn a_signal_during_any_request_takes_the_job_back() {
    for (held, signal, code) in [(1, Signal::INT, 130), (2, Signal::TERM, 143), (3, Signal::INT, 130)] {
        let (requests, (release, released)) = (Arc::new(Mutex::new(Vec::new())), mpsc::channel::<()>());
        let (seen, released) = (requests.clone(), Arc::new(Mutex::new(released)));
        let folder = served_by(move |method, path| {
            seen.lock().unwrap().push(format!("{method} {}", path.rsplit('/').next()?));
            if seen.lock().unwrap().len() == held {
                let _ = released.lock().unwrap().recv();
            }
            Some((200, json!({"metadata": {"name": "job", "uid": "u"}})))
        });
        folder.write("project/weights", noise(1 << 20));
        let child = folder.command("submit --image i --code project -- python a.py").spawn().unwrap();
        wait_until("the request", || requests.lock().unwrap().len() == held);
        kill_process(Pid::from_child(&child), signal).unwrap();
        // Only the job's own creation is waited for.
        let _kept = (held > 1).then_some(release);

        let ran = Ran::from(child.wait_with_output().unwrap()).exits(code).says("nothing was submitted");
        assert_eq!((&*ran.out, requests.lock().unwrap().last().unwrap().as_str()), ("", "DELETE job"));
    }
}
