//! The lock files that a stop leaves behind.

use crate::gang::*;

/// In the first start, rank 0 makes these files and rank 1 fails. The second start only lists what is left.
const PROGRAM: &str = r#"
import fcntl, os, sys, time

def make(path, flags=os.O_RDONLY, mode=0o777):
    os.makedirs(os.path.dirname(path), exist_ok=True)
    return os.open(path, flags | os.O_CREAT | os.O_EXCL, mode)

if os.environ["RESTARTS"] == "1":
    os.system("find files 0/tmp -type f > left.$RANK")
elif os.environ["RANK"] == "1":
    sys.exit(os.system(". ./orders.sh; await up") + 1)
else:
    make("files/baton")
    make("files/soft.lock", os.O_WRONLY, 0o644)
    # As if its holder had died before the stop.
    os.close(make("0/tmp/extension/lock"))

    make("files/keep-log", os.O_WRONLY)
    make("files/keep-input", mode=0o644)
    os.open("files/keep-old.lock", os.O_RDONLY)
    os.write(make("files/keep-full.lock", os.O_WRONLY), b"data")
    fcntl.flock(make("files/keep-flock.lock"), fcntl.LOCK_EX)
    os.close(make("0/tmp/keep-marker"))
    os.close(make("0/tmp/keep-touched.lock", mode=0o644))
    os.close(make("files/keep-linked/lock"))
    os.symlink(os.path.abspath("files/keep-linked"), "0/tmp/link")
    open("up", "w").close()
    time.sleep(600)
"#;

#[test]
fn a_restart_finds_no_lock_of_the_start_before_and_every_other_file() {
    let mut gang = Gang::new(1, 2, "exec python3 train.py").with("policy.maxRestarts", 3);
    gang.write("train.py", PROGRAM);
    gang.write("files/keep-old.lock", "");
    let old = std::fs::File::open(gang.path("files/keep-old.lock")).unwrap();
    old.set_modified(std::time::UNIX_EPOCH).unwrap();
    gang.start_with(0, |agent| agent.env_remove("TMPDIR"));

    assert_eq!(gang.wait(), [0]);
    let left = gang.sorted_lines("left.0");
    assert!(left.len() == 8 && left.iter().all(|file| file.contains("/keep-")), "{left:?}");
    assert_eq!(gang.read("0.err").matches("deleted the lock").count(), 3, "{}", gang.read("0.err"));
}
