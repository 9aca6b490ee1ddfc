//! Real agents on loopback.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::cluster::{ROOT, rendered, settle, training_job};
use crate::keys::Keys;
use crate::report::{cpu_seconds, figure, megabytes};

fn binary(name: &str) -> String {
    format!("{ROOT}/dist/bin/{name}")
}

/// A gang's agents, each on a loopback address of its own, with `slots` ranks of this script each.
/// One more comes last, to replace the last replica's.
fn agents(script: &str, replicas: u32, slots: u32, folder: &Path) -> Vec<Command> {
    // A pod runs such a copy. How much of a program is resident depends on how its file came into the page cache.
    let program = folder.join("muster-agent");
    assert!(Command::new(binary("muster-agent")).arg("install").arg(&program).status().unwrap().success());
    let launcher = json!({"type": "PerDevice", "processesPerReplica": slots});
    let pod = rendered(&[training_job(
        "job",
        json!({"image": "none", "command": ["sh", "-c", script], "launcher": launcher}),
    )])
    .remove(0);
    let mut env = pod["spec"]["containers"][0]["env"].as_array().unwrap().iter();
    let orders =
        env.find(|set| set["name"] == "MUSTER_ORDERS").unwrap()["value"].as_str().unwrap().replace("$$", "$");
    let address = |replica: u32| format!("127.77.{}.{}", replica / 250, replica % 250 + 1);
    let mut orders: Value = serde_json::from_str(&orders).unwrap();
    (orders["gang"]["replicas"], orders["gang"]["leader"]) = (json!(replicas), json!([address(0)]));

    orders["replaceable"] = json!(true);

    let keys = Keys::generate().unwrap();
    let from_the_kubelet = [
        ("muster/given/tls.crt", &*keys.certificate),
        ("muster/given/tls.key", &keys.key),
        ("muster/given/policy", &orders["policy"].to_string()),
        ("dev/termination-log", ""),
    ];
    let agent = |number: u32| {
        let (root, replica, mut orders) =
            (folder.join(number.to_string()), number.min(replicas - 1), orders.clone());
        if number != replica {
            orders["replacements"] =
                json!({"incarnations": {replica.to_string(): 1}, "unconfirmed": [replica]});
        }
        for (path, content) in from_the_kubelet {
            std::fs::create_dir_all(root.join(path).parent().unwrap()).unwrap();
            std::fs::write(root.join(path), content).unwrap();
        }
        let mut agent = Command::new(&program);
        agent.arg("run").env("MUSTER_ORDERS", orders.to_string()).env("MUSTER_ROOT", root);
        agent.env("MUSTER_REPLICA", replica.to_string()).env("MUSTER_ADDRESS", address(number));
        agent.stdout(Stdio::null()).stderr(Stdio::null());
        agent
    };
    (0..=replicas).map(agent).collect()
}

pub fn alone(rounds: usize) {
    let root = tempfile::tempdir().unwrap();
    figure(
        "The agent on disk",
        &[std::fs::metadata(binary("muster-agent")).unwrap().len() as f64 / 1e6],
        "MB",
    );

    // With two ranks, it must label their output line by line.
    let agent = |script: &str| agents(script, 1, 2, root.path()).remove(0).spawn().unwrap();
    let mut idle = agent("sleep 12");
    let cpu = || {
        let threads = std::fs::read_dir(format!("/proc/{}/task", idle.id())).unwrap().flatten();
        let schedules = threads.flat_map(|thread| std::fs::read_to_string(thread.path().join("schedstat")));
        schedules
            .map(|schedule| schedule.split(' ').next().unwrap().parse::<f64>().unwrap() / 1e6)
            .sum::<f64>()
    };
    std::thread::sleep(Duration::from_secs(1));
    let before = cpu();
    std::thread::sleep(Duration::from_secs(10));
    figure("The agent's CPU time in 10 s at rest", &[cpu() - before], "ms");
    figure("The agent, resident", &[megabytes(idle.id(), "VmRSS")], "MB");
    assert!(idle.wait().unwrap().success());

    for (what, line) in
        [("lines of 80 bytes", &*"x".repeat(79)), ("lines of a step and a loss", "step 120 loss 0.57")]
    {
        let speed = |_| {
            let mut busy = agent(&format!("yes {line} | head -c 500000000"));
            let began = Instant::now();
            assert!(busy.wait().unwrap().success());
            1000.0 / began.elapsed().as_secs_f64()
        };
        figure(
            &format!("Output through the agent, in {what}"),
            &Vec::from_iter((0..rounds).map(speed)),
            "MB/s",
        );
    }
}

/// What it costs to watch two pods of eight ranks that each print ten steps a second, and then the same with no steps.
pub fn watching() {
    const SECONDS: u32 = 30;
    let program = |line| {
        let steps = SECONDS * 10 + 50;
        format!(
            "python3 -uc 'import time\nprint(\"step 1 loss 1\")\nfor step in range(2, {steps}): {line}; time.sleep(0.1)'"
        )
    };
    for (what, line) in
        [("trains", "print(f\"step {step} loss {1 / step}\")"), ("has stopped making steps", "pass")]
    {
        let folder = tempfile::tempdir().unwrap();
        let mut commands = agents(&program(line), 2, 8, folder.path());
        // A stack would be read after 5 s, and not only after 2 minutes.
        let rules = json!([{"when": "NoProgress", "afterSeconds": 5, "action": "Report"}]);
        std::fs::write(folder.path().join("0/muster/given/policy"), json!({"rules": rules}).to_string())
            .unwrap();
        let mut gang = Vec::from_iter(commands.drain(..2).map(|mut agent| agent.spawn().unwrap()));
        std::thread::sleep(Duration::from_secs(3));
        let cpu = || Vec::from_iter(gang.iter().map(|agent| cpu_seconds(agent.id())));
        let (before, began, mut readers) = (cpu(), Instant::now(), BTreeSet::new());
        while began.elapsed().as_secs() < SECONDS.into() {
            readers.extend(gang.iter().flat_map(|agent| threads_named("stacks", agent.id())));
            std::thread::sleep(Duration::from_millis(10));
        }
        let percent = |(after, before): (f64, f64)| 100.0 * (after - before) / f64::from(SECONDS);
        let shares = Vec::from_iter(cpu().into_iter().zip(before).map(percent));
        figure(&format!("Each agent's share of a core while its job {what}"), &shares, "%");
        figure("  threads that were seen reading a stack", &[readers.len() as f64], "");
        gang.iter_mut().for_each(|agent| assert!(agent.wait().unwrap().success()));
    }
}

fn threads_named(name: &str, pid: u32) -> Vec<PathBuf> {
    let threads =
        std::fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten().map(|thread| thread.path());
    threads
        .filter(|thread| std::fs::read_to_string(thread.join("comm")).is_ok_and(|it| it.trim() == name))
        .collect()
}

/// Seconds from the first agent's launch until one rank is up, which shows that all agents have met; until every
/// rank is; from their all failing until they are again; the same from one agent's SIGTERM; and to take all stacks.
fn meet_and_restart(replicas: u32) -> [f64; 5] {
    let folder = tempfile::tempdir().unwrap();
    // The ranks of each start read a pipe, so that all fail at the moment when it is closed.
    let cue = |start: &str| format!("{}/cue{start}", folder.path().display());
    let [first, _second, _third] = ["0", "1", "2"].map(|start| {
        rustix::fs::mkfifoat(rustix::fs::CWD, cue(start), rustix::fs::Mode::RWXU).unwrap();
        std::fs::File::options().read(true).write(true).open(cue(start)).unwrap()
    });
    let script = format!(
        "echo up; [ $RANK$MUSTER_RESTARTS = 72 ] && exec sleep 99; read line <{}",
        cue("$MUSTER_RESTARTS")
    );
    let mut commands = agents(&script, replicas, 1, folder.path());
    let mut replacement = commands.pop().unwrap();
    let (output, input) = std::io::pipe().unwrap();
    let mut ranks_up = BufReader::new(output).lines();

    settle();
    let began = Instant::now();
    let mut agents: Vec<_> = commands
        .into_iter()
        .map(|mut agent| agent.stdout(input.try_clone().unwrap()).spawn().unwrap())
        .collect();
    replacement.stdout(input);
    let [met, started] = [1, replicas as usize - 1].map(|more| {
        ranks_up.nth(more - 1).unwrap().unwrap();
        began.elapsed().as_secs_f64()
    });

    settle();
    let failed = Instant::now();
    drop(first);
    ranks_up.nth(replicas as usize - 1).unwrap().unwrap();
    let restarted = failed.elapsed().as_secs_f64();

    let stop = |agent: &Child| kill_process(Pid::from_child(agent), Signal::TERM).unwrap();
    settle();
    let stopped = Instant::now();
    stop(agents.last().unwrap());
    agents.push(replacement.spawn().unwrap());
    ranks_up.nth(replicas as usize - 1).unwrap().unwrap();
    let replaced = stopped.elapsed().as_secs_f64();

    settle();
    let asked = Instant::now();
    let answer = Command::new(binary("muster-agent"))
        .arg("stacks")
        .env("MUSTER_ROOT", folder.path().join("0"))
        .output();
    let inspected = asked.elapsed().as_secs_f64();
    let stacks: Value = serde_json::from_slice(&answer.unwrap().stdout).unwrap();
    assert_eq!((&stacks["groups"][0]["ranks"][0]["rank"], &stacks["unanswered"]), (&json!(7), &json!([])));

    agents.iter().for_each(stop);
    agents.iter_mut().for_each(|agent| drop(agent.wait()));
    [met, started, restarted, replaced, inspected]
}

/// The floor: seconds to start as many ranks, with no agent.
fn bare_ranks(count: u32) -> f64 {
    settle();
    let began = Instant::now();
    let ranks: Vec<_> = (0..count).map(|_| Command::new("sh").args(["-c", ":"]).spawn().unwrap()).collect();
    ranks.into_iter().for_each(|mut rank| assert!(rank.wait().unwrap().success()));
    began.elapsed().as_secs_f64()
}

pub fn in_numbers(rounds: usize) {
    for replicas in [100, 1000] {
        let times = Vec::from_iter((0..rounds).map(|_| meet_and_restart(replicas)));
        let of = |measure: usize| Vec::from_iter(times.iter().map(|round| round[measure]));
        figure(&format!("Launching {replicas} agents until they have met"), &of(0), "s");
        figure("  until all their ranks are up", &of(1), "s");
        figure("  a restart in place of them all", &of(2), "s");
        figure("  one of them replaced", &of(3), "s");
        figure("  all their stacks, with one odd rank", &of(4), "s");
        figure(
            "  as many ranks with no agent",
            &Vec::from_iter((0..rounds).map(|_| bare_ranks(replicas))),
            "s",
        );
    }
    let job = training_job("job", json!({"image": "none", "command": ["true"], "replicas": 2}));
    let manifest = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&manifest, job.to_string()).unwrap();
    let whole_run = |_| {
        let began = Instant::now();
        let ran = Command::new(binary("muster")).args(["run", "-f"]).arg(manifest.path()).output();
        assert!(ran.unwrap().status.success());
        began.elapsed().as_secs_f64() * 1000.0
    };
    figure("`muster run` of 2 replicas that exit at once", &Vec::from_iter((0..rounds).map(whole_run)), "ms");
}
