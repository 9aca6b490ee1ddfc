//! Whether the ranks can act on the SIGTERM that follows a failure.
//!
//! A rank that catches the signal runs its handler only once it is back in Python. One that waits for a dead peer
//! never is, and its grace period would be lost time. In any doubt, the answer is that it can act.

use std::rc::Rc;
use std::time::Duration;

use tokio::task::{JoinHandle, spawn_local};
use tokio::time::{sleep, timeout};

use super::Start;
use crate::agent::clock::now;
use crate::agent::coordination::{Activity, Input, Time, ToLeader};
use crate::agent::processes::Usage;
use crate::agent::threads;
use crate::process;
use crate::protocol::{Group, Stack, Stacks};

/// How long the signal waits for the stacks from before it.
const PATIENCE: Duration = Duration::from_secs(1);
/// Time for the processes that do not catch the signal to end.
const SETTLING: Duration = Duration::from_secs(1);
/// For how long the processes must have been idle.
const WINDOW: Duration = Duration::from_secs(3);

impl Start {
    /// Notes where the ranks are. The task that it returns keeps the member told of what they do from now on.
    pub async fn watch_activity(self: Rc<Self>) -> Option<JoinHandle<()>> {
        // The stacks of a daemon's workers are not read, so nothing would be known of those.
        if self.daemon.get().is_some() || !process::descendants().iter().any(|it| it.catches_sigterm) {
            return None;
        }
        let reader = self.clone();
        let mut reading = spawn_local(async move { Some(reader.grouped(reader.find_ranks().await?)) });
        let in_time = match timeout(PATIENCE, &mut reading).await {
            Ok(stacks) => Some(stacks.ok()??),
            Err(_) => self.recent_inspection(),
        };
        let signal_time = now();
        Some(spawn_local(async move {
            // Most of a slow reading is spent in finding Python, so it may show the ranks just after the signal.
            let before = match in_time {
                Some(stacks) => stacks,
                None => reading.await.ok().flatten().unwrap_or_default(),
            };
            sleep(SETTLING).await;
            let mut earlier = self.usage().await;
            loop {
                sleep(WINDOW).await;
                let usage = self.usage().await;
                let activity = match (&usage, earlier) {
                    (Some(usage), Some(earlier)) if !self.has_stepped_since(signal_time).await => {
                        self.activity(&before, &earlier, usage).await
                    }
                    _ => Activity::CanAct,
                };
                self.context.input(Input::Local(ToLeader::Stopping(activity)));
                earlier = usage;
            }
        }))
    }

    async fn activity(&self, before: &Stacks, earlier: &Usage, usage: &Usage) -> Activity {
        let ranks = self.find_ranks().await.unwrap_or_default();
        let is_drawing = |pid| ranks.iter().any(|rank| rank.pid == pid && rank.background.is_drawing);
        if ranks.iter().any(|rank| rank.background.is_requesting) || !usage.is_idle_since(earlier, is_drawing)
        {
            return Activity::CanAct;
        }
        judge(before, &self.grouped(ranks), usage.has_device())
    }

    /// A rank whose device sets the pace is nearly always at one line, but it goes on printing steps.
    async fn has_stepped_since(&self, time: Time) -> bool {
        let elapsed = now().saturating_sub(time);
        self.progress.catch_up(true).await;
        self.progress.stillness().is_some_and(|stillness| stillness < elapsed)
    }

    async fn usage(&self) -> Option<Usage> {
        let devices = self.context.settings.orders.work.devices.clone();
        let logged = self.output_bytes.get();
        threads::run("usage", move || Usage::read(&devices, logged)).await?
    }
}

/// Compares the stacks of idle ranks with those from before the signal.
fn judge(before: &Stacks, now: &Stacks, has_device: bool) -> Activity {
    let alive = Vec::from_iter(now.groups.iter().filter(|group| !group.stack.has_ended()));
    let has_not_moved = |group: &&Group| {
        let earlier = before.groups.iter().filter(|earlier| is_same_place(&earlier.stack, &group.stack));
        let were_here = Vec::from_iter(earlier.flat_map(|earlier| &earlier.ranks).map(|it| it.rank));
        !group.stack.frames.is_empty() && group.ranks.iter().all(|it| were_here.contains(&it.rank))
    };
    if alive.is_empty() || !alive.iter().all(has_not_moved) {
        Activity::CanAct
    } else if alive.iter().all(|group| group.stack.is_waiting() || (has_device && group.spins())) {
        Activity::Blocked
    } else {
        Activity::Still
    }
}

/// Lightning's own handler broadcasts the signal, and so only adds a wait for the peers to where the rank was.
fn is_same_place(before: &Stack, now: &Stack) -> bool {
    now.frames.strip_suffix(&before.frames[..]).is_some_and(|added| {
        let is_lightnings =
            added.last().is_some_and(|handler| handler.file.ends_with("/signal_connector.py"));
        added.is_empty() || (is_lightnings && now.is_waiting() && added.iter().all(|frame| frame.library))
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
