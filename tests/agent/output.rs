//! The ranks' output.

use std::io::Read;

use crate::gang::*;

#[test]
fn lines_stay_whole_on_their_own_stream_and_say_whose_they_are() {
    let script = r#"for i in $(seq 500); do printf "$RANK-"; printf "$RANK\n"; done
        printf "%100000s\n" $RANK; printf "unfinished $RANK" >&2"#;
    let mut gang = Gang::new(1, 2, script).start();
    assert_eq!(gang.wait(), [0]);
    let lines = |rank: u32| {
        let long = format!("[rank {rank}] {}{rank}", " ".repeat(99_999));
        [vec![long], vec![format!("[rank {rank}] {rank}-{rank}"); 500]].concat()
    };
    assert!(gang.sorted_lines("0.out") == [lines(0), lines(1)].concat());
    assert_eq!(gang.sorted_lines("0.err"), ["[rank 0] unfinished 0", "[rank 1] unfinished 1"]);
}

#[test]
fn a_single_process_passes_any_bytes_through_unchanged() {
    let mut rng = fastrand::Rng::with_seed(1);
    let bytes: Vec<u8> = (0..3 << 20).map(|at| if at < 1 << 20 { rng.u8(..) } else { 0 }).collect();
    let gang = Gang::new(1, 1, "cat bytes");
    std::fs::write(gang.path("bytes"), &bytes).unwrap();
    let mut gang = gang.start();
    assert_eq!(gang.wait(), [0]);
    assert!(std::fs::read(gang.path("0.out")).unwrap() == bytes);
}

#[test]
fn a_progress_bar_shows_before_its_line_ends() {
    let gang = Gang::new(1, 2, r"[ $RANK = 0 ] || printf '\r10%%\r20%%'; await never").start();
    eventually("the bar", || gang.read("0.out") == "[rank 1] \r10%\r20%");
}

#[test]
fn a_reader_who_stalls_holds_up_the_rank_but_not_the_agent_and_loses_nothing() {
    let (mut reader, writer) = std::io::pipe().unwrap();
    let mut gang = Gang::new(1, 1, "touch up; head -c 20000000 /dev/zero; touch written");
    gang.start_with(0, |agent| agent.stdout(writer));
    reader.read_exact(&mut [0]).unwrap();
    (0..200).for_each(|_| assert_eq!(gang.get(0, "/started", "").0, 200));
    assert!(!gang.path("written").exists());
    assert_eq!(std::io::copy(&mut reader, &mut std::io::sink()).unwrap(), 19_999_999);
    assert_eq!(gang.wait(), [0]);
}

#[test]
fn a_reader_who_leaves_does_not_fail_the_job() {
    let mut gang = Gang::new(1, 1, "seq 100000");
    gang.start_with(0, |agent| agent.stdout(std::io::pipe().unwrap().1));
    assert_eq!(gang.wait(), [0]);
}
