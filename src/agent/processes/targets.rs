//! Which processes get SIGTERM first: the program that trains, and neither its wrappers nor its helpers.
//!
//! Only a program that handles SIGTERM can save. So the trainer is the topmost process that does, not counting
//! shells and known wrappers. What is below it is its helpers, and what is above it is paused.

use std::path::PathBuf;

use super::latecomers::Latecomers;
use super::ranks;
use super::snapshot::Process;
use crate::process::children_of;

/// What to do with some processes at one step of a stop.
#[derive(Default)]
pub struct Targets<'a> {
    pub signal: Vec<&'a Process>,
    /// Ranks that a trainer started. They get SIGTERM too, and the trainer may pass on a second.
    pub child_ranks: Vec<&'a Process>,
    /// Paused, a wrapper can neither pass on a signal, nor run its next command, nor kill the other ranks.
    pub pause: Vec<&'a Process>,
    /// These go on, if an earlier step paused them.
    pub resume: Vec<&'a Process>,
}

impl<'a> Targets<'a> {
    pub fn new(roots: impl Iterator<Item = &'a Process>, late: &Latecomers) -> Self {
        let mut targets = Self::default();
        for root in roots {
            if !targets.add_trainers(root, late) {
                targets.add_family(root);
            }
        }
        targets
    }

    /// Says whether it found any.
    fn add_trainers(&mut self, process: &'a Process, late: &Latecomers) -> bool {
        if process.follows_ray_job() {
            // It passes on the job's last output, and ends when the job does.
            self.resume.push(process);
            return true;
        }
        if process.is_trainer() {
            self.signal.push(process);
            self.resume.push(process);
            self.child_ranks.extend(ranks::below_trainer(process));
            return true;
        }
        let place = self.pause.len();
        let mut found = false;
        for child in process.children.iter().filter(|child| !late.contains(child)) {
            found |= self.add_trainers(child, late);
        }
        if found && (process.is_shell() || !may_relay_output(process)) {
            self.pause.insert(place, process);
        } else if !found && process.is_shell() && process.stat.catches_sigterm {
            // The script itself is the trainer. Its trap runs only once its command has ended.
            self.add_family(process);
            return true;
        }
        found
    }

    fn add_family(&mut self, process: &'a Process) {
        // A wrapper ends by itself once it has reaped its child, which may have ended already.
        let will_end = |process: &Process| process.is_wrapper() && !children_of(process.pid).is_empty();
        let needs_signal = |process: &&Process| {
            !(process.stat.ignores_sigterm || will_end(process) || process.is_remote_shell())
        };
        self.resume.extend(process.family());
        self.signal.extend(process.family().into_iter().filter(needs_signal));
    }
}

/// Pausing a wrapper that reads its child's output would block the child.
fn may_relay_output(process: &Process) -> bool {
    // Pipes and sockets have no path.
    let needs_reader = |stream: &PathBuf| stream.is_relative() || stream.starts_with("/dev/pts");
    let mut streams = process.children.iter().flat_map(|child| &child.streams[1..]);
    streams.any(|stream| needs_reader(stream) && !process.streams.contains(stream))
}
