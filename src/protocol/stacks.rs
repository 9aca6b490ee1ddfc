//! Where each rank of a gang is.

use derive_more::Display;
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::frameworks::Landmark;

/// The ranks of some replicas, with equal stacks grouped.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Stacks {
    /// The smallest first.
    pub groups: Vec<Group>,
    /// The replicas whose agents did not answer in time.
    pub unanswered: Vec<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Group {
    pub ranks: Vec<RankState>,
    #[serde(flatten)]
    pub stack: Stack,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Stack {
    /// Those of Python's main thread, the innermost first.
    pub frames: Vec<Frame>,
    /// What the frames do not show, such as that the process is stopped or is not Python.
    pub note: Option<String>,
    pub exit_code: Option<i32>,
}

#[derive(Clone, Debug, Default, Display, PartialEq, Serialize, Deserialize)]
#[display("{function} ({file}:{line})")]
#[serde(default)]
pub struct Frame {
    pub function: String,
    /// For a library: its path from where Python imports it.
    pub file: String,
    pub line: u32,
    pub library: bool,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct RankState {
    /// Absent for a process whose launcher gave it its rank in no variable.
    pub rank: Option<u32>,
    pub replica: u32,
    pub state: ProcessState,
    pub step: Option<u64>,
    /// The time since it last wrote anything.
    pub silent_seconds: Option<u64>,
}

/// That of a process's main thread.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum ProcessState {
    Running,
    Sleeping,
    /// In a wait that no signal ends, as for a disk or a device's driver.
    DiskWait,
    Stopped,
    Exited,
    #[default]
    #[serde(other)]
    Unknown,
}

/// What a stack shows of its rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Doing {
    Working,
    WaitingForPeers,
    /// Its program is over, and Python is cleaning up.
    Exiting,
    /// None of its code runs any more, not even at exit.
    Ended,
    Unread,
}

impl Stacks {
    /// Further stacks share one group. With so many there is no odd one anyway.
    const MAX_GROUPS: usize = 64;

    pub fn add(&mut self, mut group: Group) {
        let is_known = self.groups.iter().any(|known| known.stack == group.stack);
        if !is_known && self.groups.len() >= Self::MAX_GROUPS {
            group.stack = Stack::noting(format!("has none of the first {} stacks", Self::MAX_GROUPS));
        }
        match self.groups.iter_mut().find(|known| known.stack == group.stack) {
            Some(known) => known.ranks.append(&mut group.ranks),
            None => self.groups.push(group),
        }
    }

    pub fn sorted(mut self) -> Self {
        let place = |rank: &RankState| (rank.replica, rank.rank);
        self.groups.iter_mut().for_each(|group| group.ranks.sort_by_key(place));
        self.groups.sort_by_key(|group| (group.ranks.len(), group.ranks.first().map(place)));
        self
    }
}

impl Group {
    /// A rank that waits for its GPU, and so for NCCL, spins at whichever line next needs a result.
    pub fn spins(&self) -> bool {
        // The state is one reading, which can catch a rank in a short sleep.
        let running = self.ranks.iter().filter(|rank| rank.state == ProcessState::Running).count();
        !self.stack.frames.is_empty() && running * 2 >= self.ranks.len()
    }

    /// Such as `ranks 0-2,5`, or `2 processes of replicas 0-1`.
    pub fn members(&self) -> String {
        let noun = |noun: &str, numbers: Vec<u32>| {
            format!("{noun}{} {}", if numbers.len() == 1 { "" } else { "s" }, ranges(&numbers))
        };
        if let Some(ranks) = self.ranks.iter().map(|rank| rank.rank).collect() {
            return noun("rank", ranks);
        }
        let replicas = self.ranks.iter().map(|rank| rank.replica).dedup().collect();
        match self.ranks.len() {
            1 => format!("a process of {}", noun("replica", replicas)),
            count => format!("{count} processes of {}", noun("replica", replicas)),
        }
    }
}

/// Such as `0-16,18,20-63`, of numbers that are in order.
pub fn ranges(numbers: &[u32]) -> String {
    let runs = numbers.chunk_by(|one, next| one.checked_add(1) == Some(*next));
    let mut runs = runs.map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run.iter().map(u32::to_string).collect(),
    });
    let shown = runs.by_ref().take(4).join(",");
    if runs.next().is_some() { shown + ",..." } else { shown }
}

impl Stack {
    pub fn noting(note: impl Into<String>) -> Self {
        Self { note: Some(note.into()), ..Self::default() }
    }

    pub fn exited(code: i32) -> Self {
        Self { exit_code: Some(code), ..Self::noting(format!("exited with code {code}")) }
    }

    /// Such as `in load (data.py:31)`: the innermost frame of the user's own code, if there is one.
    pub fn location(&self) -> String {
        let frame = self.frames.iter().find(|frame| !frame.library).or(self.frames.first());
        let note = self
            .note
            .clone()
            .or((self.classify() == Doing::WaitingForPeers).then(|| "waiting for its peers".into()));
        note.into_iter().chain(frame.map(|frame| format!("in {frame}"))).join(", ")
    }

    /// A frame to a line, without the libraries' frames that are far from the top.
    pub fn outline(&self) -> String {
        let frames = self.frames.iter().enumerate();
        let frames = frames
            .map(|(depth, frame)| if depth < 3 || !frame.library { frame.to_string() } else { "...".into() });
        self.note.iter().cloned().chain(frames).dedup().join("\n")
    }

    pub fn classify(&self) -> Doing {
        let is_collective = |frame: &Frame| frame.is(Landmark::Collective) && !frame.is(Landmark::NoPeer);
        if *self == Self::unread() {
            Doing::Unread
        } else if self.exit_code.is_some() || *self == Self::python_ending() {
            Doing::Ended
        } else if self.note.is_none() && self.frames.first().is_some_and(is_collective) {
            Doing::WaitingForPeers
        } else if self.frames.last().is_some_and(|frame| frame.library && !frame.is(Landmark::EntryPoint)) {
            Doing::Exiting
        } else {
            Doing::Working
        }
    }

    pub fn passes(&self, landmark: Landmark) -> bool {
        self.frames.iter().any(|frame| frame.is(landmark))
    }

    pub fn unread() -> Self {
        Self::noting("could not be read in time")
    }

    /// Of an interpreter that runs no Python.
    pub fn python_ending() -> Self {
        Self::noting("starting or exiting")
    }
}

impl Frame {
    pub fn is(&self, landmark: Landmark) -> bool {
        // A user's file may have a library's name. But collectives count even if their framework runs from a checkout.
        let counts =
            self.library || matches!(landmark, Landmark::Collective | Landmark::NoPeer | Landmark::Computes);
        counts && landmark.is_at(&self.file, &self.function)
    }
}
