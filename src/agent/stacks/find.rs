//! Which of a replica's processes are its ranks, among shells, launchers and loader workers.

use std::fs;

use futures::future::{LocalBoxFuture, join_all};
use rustix::process::Pid;
use tokio::time::Instant;

use super::python::Background;
use super::tree::Tree;
use super::{isolated, python};
use crate::process::{Stat, State};
use crate::protocol::{Frame, Stack};

/// The files in which Python waits for the processes that it has started, with the function if only one does.
const WAITS_FOR_CHILD: [(&str, &str); 7] = [
    ("subprocess.py", ""),
    ("multiprocessing/popen_fork.py", ""),
    ("concurrent/futures/process.py", "_chain_from_iterable_of_lists"),
    ("torch/multiprocessing/spawn.py", "join"),
    ("torch/distributed/elastic/agent/server/api.py", ""),
    ("deepspeed/launcher/launch.py", ""),
    LOADER_WAIT,
];
const LOADER_WAIT: (&str, &str) = ("torch/utils/data/dataloader.py", "_try_get_data");
const LOADER_WORK: (&str, &str) = ("torch/utils/data/_utils/fetch.py", "");
/// A loader's workers, and what Python starts beside the processes that it spawns.
const HELPERS: [(&str, &str); 2] =
    [("torch/utils/data/_utils/worker.py", ""), ("multiprocessing/resource_tracker.py", "")];
/// What a child has outside this frame it has inherited, or is `multiprocessing`'s own.
const CHILD_START: (&str, &str) = ("multiprocessing/process.py", "_bootstrap");

/// A process that may be a rank.
pub struct Found {
    pub pid: Pid,
    pub rank: Option<u32>,
    pub background: Background,
    pub state: State,
    pub stack: Stack,
    kind: Kind,
    resident_pages: u64,
}

/// The least likely to train first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    Shell,
    Other,
    Python,
}

impl Tree {
    fn find(&self, deadline: Instant) -> LocalBoxFuture<'_, Vec<Found>> {
        Box::pin(async move {
            let mut own = self.read(deadline).await;
            if own.kind != Kind::Python {
                return Vec::from_iter([own].into_iter().chain(find_in(&self.children, deadline).await));
            }
            let frames = &own.stack.frames;
            let waits = WAITS_FOR_CHILD.iter().any(|place| is_at(frames, *place));
            let is_loading = is_at(frames, LOADER_WAIT);
            // A trainer that sets `RANK` itself passes it on to its helpers, which are far smaller than it is.
            let may_be_rank = |child: &Tree| {
                child.is_placed
                    && ((waits && !is_loading) || 2 * child.resident_pages() >= own.resident_pages)
            };
            let (ranks, others): (Vec<_>, Vec<_>) =
                self.children.iter().partition(|child| may_be_rank(child));
            let mut found = find_in(ranks, deadline).await;
            let others = find_in(others.into_iter().filter(|_| waits), deadline).await;
            let is_helper = |child: &Found| HELPERS.iter().any(|place| is_at(&child.stack.frames, *place));
            if is_loading {
                let mut children = found.iter().chain(&others);
                if let Some(worker) = children.find(|child| is_at(&child.stack.frames, LOADER_WORK)) {
                    own.stack.frames = on_top(&worker.stack.frames, frames);
                }
            } else {
                for mut child in others.into_iter().filter(|child| !child.stack.frames.is_empty()) {
                    child.stack.frames = on_top(&child.stack.frames, frames);
                    found.push(child);
                }
            }
            found.retain(|child| !is_helper(child) || is_at(&child.stack.frames, LOADER_WAIT));
            if found.is_empty() || is_loading || !waits {
                found.push(own);
            }
            found
        })
    }

    /// Those of its largest process.
    fn resident_pages(&self) -> u64 {
        self.children.iter().map(Self::resident_pages).fold(self.stat.resident_pages, u64::max)
    }

    async fn read(&self, deadline: Instant) -> Found {
        let Stat { pid, state, resident_pages, .. } = self.stat;
        let read = isolated(deadline, move || python::is_python(pid).then(|| python::frames(pid))).await;
        let note = matches!(state, State::Stopped | State::DiskWait).then(|| state.in_words().to_owned());
        let without_frames = |why: &str| Stack::noting(format!("{} ({why})", self.doing()));
        let background =
            if let Some(Some(Ok((_, threads)))) = &read { *threads } else { Background::default() };
        let (kind, stack) = match read {
            Some(Some(Ok((frames, _)))) if !frames.is_empty() => {
                (Kind::Python, Stack { frames, note, exit_code: None })
            }
            Some(Some(Ok(_))) => (Kind::Python, Stack::python_ending()),
            // The search for an interpreter that is being torn down can outlast its process.
            None | Some(Some(Err(_))) if !self.stat.is_still_alive() => {
                (Kind::Python, Stack::python_ending())
            }
            Some(Some(Err(error))) => {
                (Kind::Python, without_frames(&format!("no stack: {:.100}", error.root_cause().to_string())))
            }
            Some(None) if self.only_starts_others => (Kind::Shell, without_frames("not Python")),
            Some(None) => (Kind::Other, without_frames("not Python")),
            // Reading hangs on a process that a disk or a driver holds, which is a finding in itself.
            None if state == State::DiskWait => (Kind::Other, without_frames("could not be read")),
            None => (Kind::Other, Stack::unread()),
        };
        Found { pid, rank: self.rank, background, state, stack, kind, resident_pages }
    }

    /// Such as `sleep: sleeping in hrtimer_nanosleep`.
    fn doing(&self) -> String {
        let call = fs::read_to_string(format!("/proc/{}/wchan", self.stat.pid)).unwrap_or_default();
        let call = if call.len() > 1 && self.stat.state != State::Stopped {
            format!(" in {call}")
        } else {
            String::new()
        };
        format!("{:.60}: {}{call}", self.program, self.stat.state.in_words())
    }
}

/// A wait for a child is as good as a call, so the child's frames go on top of its parent's.
fn on_top(child: &[Frame], parent: &[Frame]) -> Vec<Frame> {
    let own = child.iter().take_while(|frame| !is_at(std::slice::from_ref(frame), CHILD_START));
    own.chain(parent).cloned().collect()
}

async fn find_in<'a>(trees: impl IntoIterator<Item = &'a Tree>, deadline: Instant) -> Vec<Found> {
    join_all(trees.into_iter().map(|tree| tree.find(deadline))).await.into_iter().flatten().collect()
}

pub async fn ranks(trees: &[Tree], deadline: Instant) -> Vec<Found> {
    let mut found = find_in(trees, deadline).await;
    found.sort_by_key(|process| std::cmp::Reverse((process.rank, process.kind, process.resident_pages)));
    match found.first() {
        Some(Found { rank: Some(_), .. }) => {
            found.retain(|process| process.rank.is_some());
            found.dedup_by_key(|process| process.rank);
        }
        Some(Found { kind: Kind::Python, .. }) => found.retain(|process| process.kind == Kind::Python),
        _ => found.truncate(1),
    }
    found
}

fn is_at(frames: &[Frame], (file, function): (&str, &str)) -> bool {
    // From Python 3.11 on, a method's name begins with its class's.
    frames.iter().any(|frame| frame.library && frame.file == file && frame.function.ends_with(function))
}
