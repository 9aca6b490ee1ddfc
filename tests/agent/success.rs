//! When a gang has succeeded.

use std::thread::sleep;
use std::time::Duration;

use crate::gang::*;
use crate::replacing::{proxy, reset};

#[test]
fn a_job_that_ends_with_rank_zero_gives_the_others_sigterm_and_their_time() {
    let script = "[ $RANK = 0 ] && { await up.1 up.2 up.3; exit; }
        trap 'sleep 3; touch saved.$RANK; exit 1' TERM; touch up.$RANK; await never";
    let mut gang = Gang::new(2, 2, script).with("work.endsWithRankZero", true).start();
    assert_eq!(gang.wait(), [0, 0]);
    assert!((1..4).all(|rank| gang.path(&format!("saved.{rank}")).exists()));
}

#[test]
fn only_rank_zeros_exit_with_code_0_ends_such_a_job_well() {
    let gang = Gang::new(2, 1, "[ $RANK = 1 ] && exec touch done; await done; sleep 0.5; exit 3");
    assert_eq!(gang.with("work.endsWithRankZero", true).start().wait(), [3, 3]);
}

#[test]
fn ranks_that_all_exit_0_during_a_cut_longer_than_the_lease_do_not_run_again() {
    for in_place in [true, false] {
        let gang = Gang::new(2, 1, "touch up.$RANK; await go").with("replaceable", true);
        let mut gang = gang.with("policy.lostTimeoutSeconds", 5).with("policy.inPlace", in_place);
        let streams = proxy(&mut gang);
        let mut gang = gang.start();
        gang.await_files(&["up.0", "up.1"]);
        gang.write("closed", "");
        reset(&streams);
        gang.write("go", "");
        sleep(Duration::from_secs(9));
        assert!([0, 1].iter().all(|replica| gang.get(*replica, "/status", "").1.get("silent").is_none()));
        std::fs::remove_file(gang.path("closed")).unwrap();
        assert_eq!(gang.wait(), [0, 0]);
        assert_eq!(gang.report(0)["counters"]["starts"], 1);
    }
}
