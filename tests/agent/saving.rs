//! Which processes a stop reaches. `sh` under other names stands in for programs that are not shells.

use std::os::unix::fs::symlink;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};

use crate::driver::{AS_PLANNED, driven, mpi};
use crate::gang::*;

/// Notes each SIGTERM, and when let go saves, if its helpers are alive: a worker, and one that left it.
const TRAINER: &str = r#"
    . ./orders.sh
    ./python -c '. ./orders.sh; trap exit TERM; echo $$ > worker.$RANK; touch working.$RANK; await never' >&- &
    (setsid sleep 600 >&- 2>&- & echo $! > daemon.$RANK)
    trap 'echo $RANK >> terms; touch term.$RANK' TERM
    echo $$ > pid.$RANK; await working.$RANK; touch up.$RANK; await term.$RANK go.$RANK
    grep -q ') [RSD]' /proc/$(cat worker.$RANK)/stat && kill -0 $(cat daemon.$RANK) || exit
    echo saved; touch saved.$RANK; exit 1"#;

fn with_programs(gang: Gang) -> Gang {
    gang.write("train.py", TRAINER);
    for program in ["python", "busybox", "conda", "mpirun", "orted"] {
        symlink("/bin/sh", gang.path(program)).unwrap();
    }
    gang
}

/// Stops the gang, lets its ranks go one by one, and checks that each had one SIGTERM and saved.
#[track_caller]
fn assert_saves(gang: &mut Gang, ranks: u32) {
    let await_all = |kind| (0..ranks).for_each(|rank| gang.await_files(&[&format!("{kind}.{rank}")]));
    await_all("up");
    gang.signal(0, Signal::TERM);
    await_all("term");
    for rank in 0..ranks {
        // Time for a signal that should not come.
        sleep(Duration::from_millis(200));
        gang.write(&format!("go.{rank}"), "");
        eventually("the rank to end", || {
            gang.path(&format!("saved.{rank}")).exists() || !gang.is_alive(&format!("pid.{rank}"))
        });
    }
    assert_eq!(gang.ending()["cause"], "Stopped");
    let command = &gang.orders["work"]["launch"]["command"];
    assert_eq!(
        gang.sorted_lines("terms"),
        Vec::from_iter((0..ranks).map(|rank| rank.to_string())),
        "{command}"
    );
    for rank in 0..ranks {
        assert!(gang.path(&format!("saved.{rank}")).exists(), "rank {rank} of {command} did not save");
        assert!(!gang.is_alive(&format!("worker.{rank}")) && !gang.is_alive(&format!("daemon.{rank}")));
    }
    assert!(!gang.path("next").exists(), "{command} went on");
}

#[test]
fn the_trainer_alone_gets_one_sigterm_however_it_is_wrapped() {
    for command in [
        "exec ./python train.py",
        "./python train.py; touch next",
        "trap exit TERM; ./python train.py; touch next",
        "exec ./busybox -c './python train.py | cat; touch next'",
        "exec ./conda -c './python train.py > log; touch next'",
        "exec env A=1 timeout 600 ./python train.py",
        "exec ./conda -c 'sh -c \"./python train.py; true\"; touch next'",
        "exec ./conda -c 'captured=$(./python train.py 2>&1); sleep 600'",
        "exec ./conda -c 'trap exit TERM; ./python train.py & wait'",
    ] {
        assert_saves(&mut with_programs(Gang::new(1, 1, command)).start(), 1);
    }
}

#[test]
fn a_pipeline_carries_the_trainers_last_words() {
    let pipeline = "cd . && ./python train.py | sed s/saved/kept/ | tee log";
    for command in [pipeline.to_owned(), format!("exec timeout 600 sh -c '{pipeline}'")] {
        let mut gang = with_programs(Gang::new(1, 1, &command)).start();
        assert_saves(&mut gang, 1);
        assert_eq!([gang.read("log"), gang.read("0.out")], ["kept\n"; 2]);
    }
}

#[test]
fn a_script_that_passes_sigterm_on_adds_none_and_runs_its_trap_afterwards() {
    let script = "trap 'kill $!; wait; sleep 0.2; cp saved.0 uploaded' TERM; ./python train.py & wait";
    let mut gang = with_programs(Gang::new(1, 1, script)).start();
    assert_saves(&mut gang, 1);
    assert!(gang.path("uploaded").exists());
}

#[test]
fn ranks_that_a_program_starts_save_though_it_would_kill_them_at_the_first_exit() {
    let spawn = "exec ./conda -c 'RANK=1 ./python train.py & RANK=0 ./python train.py; kill -KILL $!'";
    assert_saves(&mut with_programs(Gang::new(1, 1, spawn)).start(), 2);
}

/// Like torchrun, it kills its ranks when it is signalled or one has ended, and serves a store from another thread.
const LAUNCHER: &str = r#"
import os, signal, subprocess, sys, threading, time
def abort(*_):
    os.system(f"kill -KILL {' '.join(str(rank.pid) for rank in ranks)}")
    sys.exit(1)
def serve():
    while True:
        for name in os.listdir():
            if name.startswith("asked"): open(name.replace("asked", "answered"), "w").close()
        time.sleep(0.02)
signal.signal(signal.SIGTERM, abort)
first = 2 * int(os.environ["REPLICA"])
if first == 0: threading.Thread(target=serve, daemon=True).start()
ranks = [subprocess.Popen(["env", f"RANK={first + slot}", *sys.argv[1:]], start_new_session=True) for slot in (0, 1)]
os.wait()
abort()"#;

fn under_launcher(replicas: u32, command: &str) -> Gang {
    let gang = with_programs(Gang::new(replicas, 2, command).with("work.start", "EachReplica"));
    ["torchrun", "deepspeed.launcher.launch", "tune"].iter().for_each(|name| gang.write(name, LAUNCHER));
    gang
}

#[test]
fn a_launchers_ranks_keep_their_helpers_and_outlive_each_other() {
    for command in [
        "exec python3 torchrun ./python train.py",
        "python3 -u ./torchrun sh -c './python train.py | cat' | cat; touch next",
        "exec ./conda -c 'python3 deepspeed.launcher.launch ./python train.py; touch next'",
        "exec python3 tune TORCHELASTIC_MAX_RESTARTS=0 ./python train.py",
        "exec ./conda -c 'trap \"kill \\$!\" TERM; python3 torchrun ./python train.py & wait; wait'",
        "exec bash -c 'exec > >(cat); exec python3 torchrun ./python train.py'",
    ] {
        assert_saves(&mut under_launcher(1, command).start(), 2);
    }
}

#[test]
fn a_launcher_serves_its_store_until_the_ranks_of_every_replica_have_saved() {
    let gang = under_launcher(2, "exec python3 torchrun ./python train.py");
    gang.write("train.py", &TRAINER.replace("echo saved", "touch asked.$RANK; await answered.$RANK"));
    assert_saves(&mut gang.start(), 4);
}

#[test]
fn where_ptrace_is_forbidden_a_launchers_ranks_still_save() {
    let mut gang = under_launcher(1, "exec python3 torchrun ./python train.py");
    gang.start_with(0, forbid_ptrace);
    assert_saves(&mut gang, 2);
}

/// Keeps running a command that starts a helper.
fn again_and_again(command: &str) -> String {
    format!("while [ -e orders.sh ]; do {command} sleep 0.05; done")
}

/// It outlasts its SIGTERM and the start of the next, so there is no moment without one.
const HELPER: &str = "./python -c 'trap : TERM; sleep 0.3; sleep 0.3' &";

#[test]
fn a_stop_does_not_chase_what_a_spared_parent_keeps_starting() {
    let keep_starting = "import subprocess, threading, time
def keep_starting():
    while True:
        subprocess.Popen(['./python', '-c', 'trap : TERM; sleep 0.3; sleep 0.3'], stdout=subprocess.PIPE)
        time.sleep(0.05)
threading.Thread(target=keep_starting, daemon=True).start()";

    let launcher = under_launcher(1, "exec python3 torchrun ./python train.py");
    let until_rank_ends = LAUNCHER.replace("os.wait()", "ranks[0].wait()");
    launcher.write("torchrun", &format!("{keep_starting}{until_rank_ends}"));
    assert_saves(&mut launcher.start(), 2);

    // A wrapper that reads its children's output is not paused.
    let wrapper = with_programs(Gang::new(1, 1, "exec python3 wrapper"));
    wrapper.write(
        "wrapper",
        &format!("{keep_starting}\nsubprocess.run(['./python', 'train.py']); time.sleep(600)"),
    );
    assert_saves(&mut wrapper.start(), 1);

    let orphans = again_and_again(&format!("({HELPER});"));
    let daemon = Gang::new(1, 1, "exec ./python train.py").with("work.daemon", shell(&orphans));
    assert_saves(&mut with_programs(daemon).start(), 1);

    // With ptrace, this mpirun would wait for the first `sleep` whose exit is held.
    let mut mpirun = under_mpirun("./python train.py");
    mpirun.write("launch", &mpirun.read("launch").replace("wait", &again_and_again(HELPER)));
    mpirun.start_with(0, forbid_ptrace);
    assert_saves(&mut mpirun, 2);
}

#[test]
fn a_ray_job_that_starts_during_the_stop_gets_its_sigterm() {
    let node = "await late; ./ray::JobSupervisor -c 'sleep 600; touch ended'; await never";
    let gang = Gang::new(1, 1, "./python ray job submit").with("work.daemon", shell(node));
    let gang = with_programs(gang);
    symlink("/bin/sh", gang.path("ray::JobSupervisor")).unwrap();
    gang.write("ray", ". ./orders.sh; touch submitted; await ended");
    let mut gang = gang.start();
    gang.await_files(&["submitted"]);
    gang.signal(0, Signal::TERM);
    sleep(Duration::from_millis(300));
    gang.write("late", "");
    assert_eq!(gang.wait(), [143]);
}

#[test]
fn a_submitted_ray_job_saves_in_any_replica_and_its_last_output_arrives() {
    for (replica, job) in [(0, "sh -c './python train.py; touch next'"), (1, "./conda job_process.py")] {
        let node = "[ $REPLICA = $(cat place) ] && RANK=0 ./ray::JobSupervisor supervise; await never";
        let gang = Gang::new(2, 1, "./python ray job submit | cat; touch next").with("work.start", "Leader");
        let gang = with_programs(gang.with("work.daemon", shell(node)));
        symlink("/bin/sh", gang.path("ray::JobSupervisor")).unwrap();
        gang.write("place", &replica.to_string());
        gang.write(
            "supervise",
            &format!(". ./orders.sh; await submitted; trap exit TERM; {job} & {}", again_and_again(HELPER)),
        );
        gang.write("job_process.py", "trap : TERM; ./python train.py; true");
        gang.write("ray", ". ./orders.sh; touch submitted; await saved.0; sleep 0.2; echo the job has ended");
        let mut gang = gang.start();
        assert_saves(&mut gang, 1);
        assert_eq!(gang.read("0.out").lines().last(), Some("the job has ended"));
    }
}

#[test]
fn a_stopped_trainer_is_continued() {
    let mut gang = with_programs(Gang::new(1, 1, "./python train.py; true")).start();
    gang.await_files(&["up.0"]);
    for process in ["pid.0", "worker.0"] {
        kill_process(Pid::from_raw(gang.read(process).trim().parse().unwrap()).unwrap(), Signal::STOP)
            .unwrap();
        let stat = format!("/proc/{}/stat", gang.read(process).trim());
        eventually("it to stop", || std::fs::read_to_string(&stat).unwrap().contains(") T"));
    }
    assert_saves(&mut gang, 1);
}

#[test]
fn nothing_outlives_the_grace_period() {
    let gang = with_programs(Gang::new(1, 1, "echo $$ > shell; ./python train.py | cat"));
    let mut gang = gang.with("policy.graceSeconds", 1).start();
    gang.await_files(&["up.0"]);
    gang.signal(0, Signal::TERM);
    assert_eq!(gang.wait(), [143]);
    assert!(["shell", "pid.0", "worker.0", "daemon.0"].iter().all(|process| !gang.is_alive(process)));
}

#[test]
fn wrapped_mpi_ranks_keep_their_helpers() {
    for rank in ["exec ./python train.py", "./python train.py | cat; touch next"] {
        assert_saves(&mut with_programs(mpi(AS_PLANNED, rank)).start(), 4);
    }
}

#[test]
fn a_drivers_own_mpirun_learns_nothing_until_every_rank_has_saved() {
    for rank in ["./python train.py", "sh -c './python train.py | cat'"] {
        let gang = with_programs(driven("trap 'touch trapped; exit' TERM; ./mpirun launch; touch next"));
        // Like the real ones, these kill every rank when they are signalled, or when one rank ends.
        let abort = "abort() { kill -KILL $(cat pid.*); exit 1; }; trap abort TERM\n";
        gang.write("daemon", &format!("{abort}RANK=$1 {rank} & wait; abort"));
        gang.write("launch", &format!("{abort}./orted daemon 0 & ssh $HOST1 exec ./orted daemon 1 & wait"));
        let mut gang = gang.start();
        assert_saves(&mut gang, 2);
        assert!(gang.path("trapped").exists());
    }
}

#[test]
fn a_drivers_remote_commands_are_stopped_by_their_own_replicas() {
    let script =
        "ssh $HOST0 'RANK=0 ./python train.py; true' & ssh $HOST1 'RANK=1 ./python train.py; true' & wait";
    assert_saves(&mut with_programs(driven(script)).start(), 2);
}

#[test]
fn on_one_machine_ranks_that_another_replicas_driver_started_save_too() {
    let placement = "for rank in 0 1 2 3; do PMI_RANK=$rank muster-rank & done; wait";
    for rank in ["exec ./python train.py", "./python train.py | cat; touch next"] {
        assert_saves(&mut with_programs(mpi(placement, rank)).start(), 4);
    }
}

/// Two ranks under an `mpirun` of the user's, which the agent traces during a stop.
fn under_mpirun(rank: &str) -> Gang {
    let gang = with_programs(Gang::new(1, 1, "exec ./mpirun launch"));
    gang.write("launch", &format!("RANK=0 {rank} & RANK=1 {rank} & wait"));
    gang
}

#[test]
fn a_traced_rank_can_end_itself_with_sigterm_once_it_has_saved() {
    let gang = under_mpirun("./python raise.py");
    gang.write(
        "raise.py",
        ". ./orders.sh; trap 'touch term.$RANK' TERM; touch up.$RANK; await term.$RANK
        trap - TERM; kill $$; touch survived",
    );
    let mut gang = gang.start();
    gang.await_files(&["up.0", "up.1"]);
    gang.signal(0, Signal::TERM);
    assert_eq!(gang.wait(), [143]);
    assert!(gang.path("term.0").exists() && gang.path("term.1").exists());
    assert!(!gang.path("survived").exists());
}

/// Gives the agent a seccomp filter under which `ptrace` fails, as a container runtime's profile may.
#[allow(unsafe_code, reason = "the standard library cannot install a filter")]
fn forbid_ptrace(agent: &mut Command) -> &mut Command {
    use libc::*;
    let step = |code: u32, k: u32, jf: u8| sock_filter { code: code as u16, jt: 0, jf, k };
    let mut filter = [
        // Load the number of the call, and skip the refusal unless it is ptrace.
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JEQ | BPF_K, SYS_ptrace as u32, 1),
        step(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM as u32, 0),
        step(BPF_RET | BPF_K, SECCOMP_RET_ALLOW, 0),
    ];
    // SAFETY: the closure allocates nothing, and the kernel copies the filter before the call returns.
    unsafe {
        agent.pre_exec(move || {
            let program = sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
            let installed = prctl(PR_SET_NO_NEW_PRIVS, 1usize, 0usize, 0usize, 0usize) == 0
                && prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER as usize, &raw const program) == 0;
            if installed { Ok(()) } else { Err(std::io::Error::last_os_error()) }
        })
    }
}

#[test]
fn where_ptrace_is_forbidden_the_ranks_still_get_one_sigterm_and_save() {
    for (forbidden, rank) in
        [(false, "./python train.py"), (true, "./python train.py"), (true, "sh -c './python train.py | cat'")]
    {
        let mut gang = under_mpirun(rank);
        let note_tracer = "grep TracerPid /proc/$$/status > tracer.$RANK; echo saved";
        gang.write("train.py", &TRAINER.replace("echo saved", note_tracer));
        gang.start_with(0, |agent| if forbidden { forbid_ptrace(agent) } else { agent });
        assert_saves(&mut gang, 2);
        assert_eq!(gang.read("tracer.0") == "TracerPid:\t0\n", forbidden);
    }
}
