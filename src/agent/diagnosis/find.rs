//! Reads the stack of the process that stands for each rank, among shells, launchers and loader workers.

use futures::future::join_all;
use tokio::time::Instant;

use super::{PATIENCE, isolated, python};
use crate::agent::processes::Process;
use crate::process;
use crate::protocol::{Frame, Landmark, ProcessState, Stack};

/// A process that may be a rank.
pub struct Found<'a> {
    pub process: &'a Process,
    pub stack: Stack,
    /// Every frame that was seen in any of its threads.
    pub all_threads: Stack,
    kind: Kind,
}

/// The least likely to train first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    Shell,
    Other,
    Python,
}

pub async fn read_ranks(trees: &[Process]) -> Vec<Found<'_>> {
    let mut found = find_all(trees.iter().collect(), Instant::now() + PATIENCE).await;
    found.sort_by_key(|it| std::cmp::Reverse((it.process.rank, it.kind, it.process.stat.resident_pages)));
    match found.first() {
        Some(first) if first.process.rank.is_some() => {
            found.retain(|it| it.process.rank.is_some());
            found.dedup_by_key(|it| it.process.rank);
        }
        Some(Found { kind: Kind::Python, .. }) => found.retain(|it| it.kind == Kind::Python),
        _ => found.truncate(1),
    }
    found
}

async fn find_all(trees: Vec<&Process>, deadline: Instant) -> Vec<Found<'_>> {
    let found = join_all(trees.into_iter().map(|tree| Box::pin(find(tree, deadline))));
    found.await.into_iter().flatten().collect()
}

async fn find(process: &Process, deadline: Instant) -> Vec<Found<'_>> {
    let mut own = read(process, deadline).await;
    if own.kind != Kind::Python {
        let below = find_all(process.children.iter().collect(), deadline).await;
        return [own].into_iter().chain(below).collect();
    }
    let is_loading = own.stack.passes(Landmark::WaitsForLoader);
    let only_waits = own.stack.passes(Landmark::WaitsForChild) && !is_loading;
    // A trainer that sets `RANK` itself passes it on to its helpers, which are far smaller than it is.
    let is_large = |it: &&Process| 2 * it.stat.resident_pages >= process.stat.resident_pages;
    let may_be_rank =
        |child: &&Process| child.is_placed && (only_waits || child.family().iter().any(is_large));
    let (ranks, others) = process.children.iter().partition(may_be_rank);
    let mut found = find_all(ranks, deadline).await;
    if is_loading {
        let others = find_all(others, deadline).await;
        if let Some(worker) =
            found.iter().chain(&others).find(|child| child.stack.passes(Landmark::LoadsBatch))
        {
            own.stack.frames = on_top(&worker.stack, &own.stack);
        }
    } else if only_waits {
        for mut child in find_all(others, deadline).await.into_iter().filter(|it| !it.stack.frames.is_empty())
        {
            child.stack.frames = on_top(&child.stack, &own.stack);
            found.push(child);
        }
    }
    found.retain(|child| {
        !child.stack.passes(Landmark::Helper) || child.stack.passes(Landmark::WaitsForLoader)
    });
    if found.is_empty() || !only_waits {
        found.push(own);
    }
    found
}

/// A wait for a child is as good as a call, so the child's frames go on top of its parent's.
fn on_top(child: &Stack, parent: &Stack) -> Vec<Frame> {
    let own = child.frames.iter().take_while(|frame| !frame.is(Landmark::ChildStart));
    own.chain(&parent.frames).cloned().collect()
}

async fn read(process: &Process, deadline: Instant) -> Found<'_> {
    let (pid, state) = (process.pid, process.stat.state);
    let found = |kind, stack| Found { process, stack, all_threads: Stack::default(), kind };
    let unreadable = |kind, why: &str| found(kind, without_frames(process, why));
    if process.only_starts_others() {
        return unreadable(Kind::Shell, "not Python");
    }
    match isolated(deadline, move || python::is_python(pid).then(|| python::frames(pid))).await {
        Some(Some(Ok((frames, all_threads)))) => {
            let is_unusual = matches!(state, ProcessState::Stopped | ProcessState::DiskWait);
            let stack = if frames.is_empty() {
                Stack::python_ending()
            } else {
                Stack { frames, note: is_unusual.then(|| in_words(state)), exit_code: None }
            };
            Found { all_threads, ..found(Kind::Python, stack) }
        }
        // The search for an interpreter that is being torn down can outlast its process.
        None | Some(Some(Err(_))) if !process.stat.is_still_alive() => {
            found(Kind::Python, Stack::python_ending())
        }
        Some(Some(Err(error))) => {
            unreadable(Kind::Python, &format!("no stack: {:.100}", error.root_cause().to_string()))
        }
        Some(None) => unreadable(Kind::Other, "not Python"),
        // Reading hangs on a process that a disk or a driver holds, which is a finding in itself.
        None if state == ProcessState::DiskWait => unreadable(Kind::Other, "could not be read"),
        None => found(Kind::Other, Stack::unread()),
    }
}

/// Such as `sleep: sleeping in hrtimer_nanosleep (not Python)`.
fn without_frames(process: &Process, why: &str) -> Stack {
    let (program, state) = (process.program.replace(char::is_control, "?"), process.stat.state);
    let call = process::read(process.pid, "wchan");
    let call =
        if call.len() > 1 && state != ProcessState::Stopped { format!(" in {call}") } else { String::new() };
    Stack::noting(format!("{program:.60}: {}{call} ({why})", in_words(state)))
}

fn in_words(state: ProcessState) -> String {
    match state {
        ProcessState::DiskWait => "waiting for a disk or a device".into(),
        _ => format!("{state:?}").to_lowercase(),
    }
}
