//! The fixtures are what `muster-agent stacks` printed for PyTorch's DDP over Gloo.

use serde_json::{Value, json};

use super::liveness::judge;
use super::*;
use crate::agent::coordination::Activity;
use crate::protocol::{Doing, Landmark, ProcessState, RankState, Stacks, Symptom};

/// Rank 1's loader is stuck, and ranks 0 and 2 wait for it in `backward`.
const STUCK_LOADER: &str = include_str!("fixtures/stuck-loader.json");
/// Two ranks under torchrun sleep between two steps.
const BETWEEN_STEPS: &str = include_str!("fixtures/torchrun-between-steps.json");

fn recorded(json: &str) -> Stacks {
    serde_json::from_str(json).unwrap()
}

#[test]
fn the_rank_whose_loader_is_stuck_is_the_suspect() {
    let stacks = recorded(STUCK_LOADER);
    let [loading, waiting] = [0, 1].map(|group| &stacks.groups[group].stack);
    assert_eq!([loading.classify(), waiting.classify()], [Doing::Working, Doing::WaitingForPeers]);
    for landmark in [Landmark::WaitsForLoader, Landmark::LoadsBatch, Landmark::Helper] {
        assert!(loading.passes(landmark) && !waiting.passes(landmark));
    }
    let suspect = stacks.suspect(Symptom::Hang).unwrap();
    assert_eq!((suspect.rank, suspect.blamed), (Some(1), true));
    assert_eq!(suspect.location, "in read_shard (train.py:12)");
    assert_eq!(recorded(BETWEEN_STEPS).suspect(Symptom::Hang), None);
}

#[test]
fn ranks_that_stay_in_backward_are_blocked_and_those_that_have_left_it_can_act() {
    let all = recorded(STUCK_LOADER);
    let waiting = Stacks { groups: all.groups[1..].to_vec(), ..Stacks::default() };
    assert_eq!(judge(&all, &waiting, false), Activity::Blocked);
    assert_eq!(judge(&all, &all, false), Activity::Still);
    assert_eq!(judge(&all, &recorded(BETWEEN_STEPS), false), Activity::CanAct);
}

#[test]
fn a_users_file_with_a_librarys_name_is_no_landmark() {
    let mut stack = recorded(STUCK_LOADER).groups.remove(0).stack;
    stack.frames.iter_mut().for_each(|frame| frame.library = false);
    assert!(!stack.passes(Landmark::WaitsForLoader));
}

#[test]
fn states_are_written_as_the_last_release_reads_them_and_a_new_one_is_unknown() {
    for state in ["Running", "Sleeping", "DiskWait", "Stopped", "Exited"] {
        let rank = json!({"replica": 0, "state": state});
        assert_eq!(json!(serde_json::from_value::<RankState>(rank.clone()).unwrap()), rank);
    }
    assert_eq!(serde_json::from_value::<ProcessState>(Value::from("Parked")).unwrap(), ProcessState::Unknown);
}

#[tokio::test]
async fn a_reader_that_panics_or_hangs_gives_no_answer_and_stops_no_other() {
    let (_never, wait) = std::sync::mpsc::channel::<()>();
    let after = |seconds| Instant::now() + Duration::from_secs(seconds);
    assert_eq!(isolated(after(0), move || wait.recv().is_ok()).await, None);
    assert_eq!(isolated(after(600), || Vec::<u8>::new()[0]).await, None);
    assert_eq!(isolated(after(600), || 7).await, Some(7));
}

#[test]
fn a_wait_for_peers_is_told_from_other_timeouts() {
    for line in [
        "Timed out waiting 1800000ms for recv operation to complete",
        "[Rank 0]: Ranks 2 failed to pass monitoredBarrier in 5000 ms",
        "torch.distributed.DistStoreError: wait timeout after 600000ms, keys: /default_pg/0//cpu//0/0",
        "torch.distributed.DistStoreError: Timed out after 601 seconds waiting for clients. 2/3 clients joined.",
        "DistNetworkError: The client socket has timed out after 600000ms while trying to connect to (a, 1).",
        "RuntimeError: Socket Timeout",
        "Timed out initializing process group in store based barrier on rank 1, for key: store_based_barrier_key:1",
    ] {
        assert!(tells_of_timeout(line.as_bytes()), "{line}");
    }
    for line in
        ["Lock wait timeout exceeded", "ReadTimeoutError: Read timed out.", "socket.timeout: timed out"]
    {
        assert!(!tells_of_timeout(line.as_bytes()), "{line}");
    }
}
