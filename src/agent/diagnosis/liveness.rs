//! Whether the ranks can act on the SIGTERM that follows a failure.
//!
//! A rank that catches the signal runs its handler only once it is back in Python. One that waits for a dead peer
//! never is, and its grace period would be lost time. In any doubt, the answer is that it can act.

use super::find::Found;
use super::usage::Usage;
use crate::agent::coordination::Activity;
use crate::protocol::{Doing, Group, Landmark, Stack, Stacks};

/// Judges the ranks by their stacks before the signal and now, and by two readings of their usage since.
pub fn liveness(ranks: &[Found], [before, now]: [&Stacks; 2], [earlier, usage]: [&Usage; 2]) -> Activity {
    let at = |landmark| ranks.iter().filter(move |rank| rank.all_threads.passes(landmark));
    let is_drawing = |pid| at(Landmark::Animation).any(|rank| rank.process.pid == pid);
    if at(Landmark::Request).next().is_some() || !usage.is_idle_since(earlier, is_drawing) {
        return Activity::CanAct;
    }
    judge(before, now, usage.has_device())
}

/// Compares the stacks of idle ranks with those from before the signal.
pub(super) fn judge(before: &Stacks, now: &Stacks, has_device: bool) -> Activity {
    let alive = Vec::from_iter(now.groups.iter().filter(|group| group.stack.classify() != Doing::Ended));
    let has_not_moved = |group: &&Group| {
        let earlier = before.groups.iter().filter(|earlier| is_same_place(&earlier.stack, &group.stack));
        let were_here = Vec::from_iter(earlier.flat_map(|earlier| &earlier.ranks).map(|it| it.rank));
        !group.stack.frames.is_empty() && group.ranks.iter().all(|it| were_here.contains(&it.rank))
    };
    let is_blocked =
        |group: &&Group| group.stack.classify() == Doing::WaitingForPeers || (has_device && group.spins());
    if alive.is_empty() || !alive.iter().all(has_not_moved) {
        Activity::CanAct
    } else if alive.iter().all(is_blocked) {
        Activity::Blocked
    } else {
        Activity::Still
    }
}

/// Lightning's own handler broadcasts the signal, and so only adds a wait for the peers to where the rank was.
fn is_same_place(before: &Stack, now: &Stack) -> bool {
    now.frames.strip_suffix(&before.frames[..]).is_some_and(|added| {
        let is_lightnings = added.last().is_some_and(|handler| handler.is(Landmark::BroadcastsSignal));
        added.is_empty()
            || (is_lightnings
                && now.classify() == Doing::WaitingForPeers
                && added.iter().all(|frame| frame.library))
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// A letter for each rank: `w` waits in a collective, `x` has exited, `?` is not Python, and any other is in a
    /// function of that name. A capital spins there instead of sleeping.
    fn replica(letters: &str) -> Stacks {
        let mut stacks = Stacks::default();
        for (rank, letter) in letters.chars().enumerate() {
            let mut group = match letter.to_ascii_lowercase() {
                'w' => json!({"frames": [{"file": "torch/distributed/distributed_c10d.py"}]}),
                'x' => json!({"exitCode": 1}),
                '?' => json!({"note": "sh: sleeping (not Python)"}),
                function => json!({"frames": [{"function": function, "file": "train.py"}]}),
            };
            let state = if letter.is_uppercase() { "Running" } else { "Sleeping" };
            group["ranks"] = json!([{"rank": rank, "state": state}]);
            stacks.add(serde_json::from_value(group).unwrap());
        }
        stacks
    }

    #[test]
    fn of_the_handlers_that_wait_for_peers_only_lightnings_own_has_not_moved() {
        let stack = |files: &[&str]| {
            let frame = |file: &&str| json!({"file": file, "library": file.contains('/')});
            serde_json::from_value(json!({"frames": Vec::from_iter(files.iter().map(frame))})).unwrap()
        };
        let (collective, lightning) =
            ("torch/distributed/distributed_c10d.py", "lightning/signal_connector.py");
        for (now, is_same) in [
            (&[collective, lightning, "train.py"][..], true),
            (&[collective, "handler.py", "train.py"], false),
            (&[collective, "handler.py", lightning, "train.py"], false),
            (&["torch/serialization.py", lightning, "train.py"], false),
        ] {
            assert_eq!(is_same_place(&stack(&["train.py"]), &stack(now)), is_same, "{now:?}");
        }
    }

    #[test]
    fn only_ranks_that_have_waited_at_one_place_since_before_the_signal_are_blocked() {
        use Activity::*;
        for (before, now, has_device, expected) in [
            ("wx", "wx", false, Blocked),
            ("wa", "wx", false, Blocked),
            ("AAwA", "AAwa", true, Blocked),
            ("AA", "AA", false, Still),
            ("wa", "wa", true, Still),
            ("aw", "ww", false, CanAct),
            ("wA", "wB", true, CanAct),
            ("w?", "w?", false, CanAct),
            ("ww", "xx", false, CanAct),
        ] {
            assert_eq!(judge(&replica(before), &replica(now), has_device), expected, "{before} {now}");
        }
    }
}
