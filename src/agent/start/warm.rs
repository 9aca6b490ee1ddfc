//! Keeps a standby for each of the replica's processes while they train, for as long as memory allows.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::io::Read;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;
use std::{env, fs};

use serde_json::json;
use tokio::sync::watch::Sender;
use tokio::time::sleep;

use super::{Start, piped_command};
use crate::agent::coordination::Resumption;
use crate::agent::pod::Settings;
use crate::agent::processes::{Bequest, Children, Standby, Started};
use crate::agent::python::{IMPORTS_VARIABLE, ImportLists, Package};
use crate::agent::system::memory::{self, Memory};
use crate::protocol::{Command, StartMode, Warmth};

const PERIOD: Duration = Duration::from_secs(1);
/// What a standby is taken to need until it has more. PyTorch with Transformers has half of it.
const STANDBY_BYTES: u64 = 512 << 20;

/// What lasts from start to start.
#[derive(Default)]
pub struct Standbys {
    /// By slot.
    pub waiting: RefCell<BTreeMap<u32, Standby>>,
    /// Each slot's list of imports, once the ranks train. Replica 0 gives them to pods that have yet to join.
    pub imports: Sender<ImportLists>,
    /// The most memory that the pod has had in use without them.
    peak: Cell<u64>,
}

impl Standbys {
    /// With those that the pod made as a spare.
    pub fn inherit(settings: &Settings, children: &Children) -> Self {
        let file = Package::of(settings).standbys_file();
        let bequests: BTreeMap<u32, Bequest> =
            serde_json::from_slice(&fs::read(&file).unwrap_or_default()).unwrap_or_default();
        fs::remove_file(file).ok();
        let waiting =
            bequests.into_iter().filter_map(|(slot, it)| Some((slot, Standby::inherit(children, it)?)));
        Self { waiting: RefCell::new(waiting.collect()), ..Self::default() }
    }

    /// Ends them, unless the pod is a spare that is about to take its place.
    pub fn close(&self, settings: &Settings) {
        let waiting = self.waiting.take();
        if settings.is_waiting_spare() && settings.has_new_place() {
            let bequests =
                waiting.into_iter().filter_map(|(slot, standby)| Some((slot, standby.bequeath()?)));
            fs::write(
                Package::of(settings).standbys_file(),
                json!(BTreeMap::from_iter(bequests)).to_string(),
            )
            .ok();
        }
    }
}

impl Start {
    pub async fn keep_standbys(self: Rc<Self>) {
        if self.context.settings.replica == 0 {
            let package = Package::of(&self.context.settings);
            let lists = (0..self.process_count()).map_while(|slot| package.imports(slot));
            self.context.standbys.imports.send_replace(lists.collect());
        }
        let mut warmth = None;
        while !self.is_stopping() {
            warmth = Some(self.tend_standbys(warmth));
            if warmth != Some(Warmth::Ready) {
                self.context.standbys.waiting.take();
            }
            self.progress.warmth.set(warmth);
            sleep(PERIOD).await;
        }
    }

    /// `before` is the last answer in this start.
    fn tend_standbys(&self, before: Option<Warmth>) -> Warmth {
        let waiting = &self.context.standbys.waiting;
        match before {
            _ if self.context.settings.policy().cold_restart => Warmth::TurnedOff,
            Some(lasting @ (Warmth::Launcher | Warmth::NotPython | Warmth::Ended)) => lasting,
            _ if !self.may_have_standbys() => Warmth::Launcher,
            None if !self.command(&self.facts).is_ok_and(|command| self.is_python(&command)) => {
                Warmth::NotPython
            }
            _ if !self.has_room_for_standbys() => Warmth::LowMemory,
            Some(Warmth::Ready) if waiting.borrow_mut().values_mut().all(Standby::is_waiting) => {
                Warmth::Ready
            }
            Some(Warmth::Ready) => Warmth::Ended,
            _ => (0..self.process_count())
                .try_for_each(|slot| self.spawn_standby(slot))
                .err()
                .unwrap_or(Warmth::Ready),
        }
    }

    pub(super) fn wants_standbys(&self) -> bool {
        self.may_have_standbys() && !self.context.settings.policy().cold_restart
    }

    fn may_have_standbys(&self) -> bool {
        let work = &self.context.settings.orders.work;
        work.start != StartMode::Leader
            && work.daemon.is_empty()
            && !work.needs_cold_start
            && !work.interactive
    }

    /// Has the process list its imports, if it may come to have a standby.
    pub(super) fn ask_for_imports(&self, command: &mut Command, slot: u32) {
        if self.wants_standbys() && self.is_python(command) {
            let file = Package::of(&self.context.settings).imports_file(slot);
            command.env.insert(IMPORTS_VARIABLE.into(), format!("{}:{}", std::process::id(), file.display()));
        }
    }

    fn spawn_standby(&self, slot: u32) -> Result<(), Warmth> {
        let settings = &self.context.settings;
        // The list also proves that this command runs the package, without which the standby would not wait.
        if !Package::of(settings).imports_file(slot).exists() {
            return Err(Warmth::NoImports);
        }
        let mut facts = self.facts.at(settings.replica, slot, settings.slots());
        facts.restarts = facts.restarts.saturating_add(1);
        let mut command = self.command_with(&facts, &Resumption::default()).map_err(|_| Warmth::Ended)?;
        self.ask_for_imports(&mut command, slot);
        let started_as = Started::InPlace(self.with_inherited(&command));
        let standby = piped_command(&command.words, &command.env)
            .and_then(|piped| Standby::spawn(&self.context.children, started_as, piped));
        self.context.standbys.waiting.borrow_mut().insert(slot, standby.map_err(|_| Warmth::Ended)?);
        Ok(())
    }

    fn has_room_for_standbys(&self) -> bool {
        let (settings, Standbys { waiting, peak, .. }) = (&self.context.settings, &*self.context.standbys);
        let Some(memory) = Memory::read(settings.in_pod()) else { return false };
        let held: u64 = waiting.borrow().values().map(|standby| memory::private_bytes(standby.pid)).sum();
        peak.update(|peak| peak.max(memory.used.saturating_sub(held)));
        let needed = held.max(STANDBY_BYTES * u64::from(self.process_count()));
        let allowed = memory.limit.or(settings.orders.work.memory_request).or_else(|| memory.with_free());
        allowed.is_some_and(|allowed| peak.get().saturating_mul(2).saturating_add(needed) <= allowed)
    }

    /// Whether it is an interpreter, or a script that names one. Anything else would run the user's code early.
    pub(super) fn is_python(&self, Command { words, env }: &Command) -> bool {
        if runs_package(words.iter().map(String::as_str)) {
            return true;
        }
        let Some(program) = words.first() else { return false };
        let path = env.get("PATH").or(self.context.settings.environment.get("PATH"));
        let folders = path.into_iter().flat_map(env::split_paths);
        let file = match program.contains('/') {
            true => Some(program.into()),
            false => folders.map(|folder| folder.join(program)).find(|file| file.is_file()),
        };
        file.is_some_and(|file| names_interpreter(&file))
    }
}

/// Whether the first word is Python, with no option that makes it ignore `PYTHONPATH` or `sitecustomize`.
fn runs_package<'a>(mut words: impl Iterator<Item = &'a str>) -> bool {
    let version = words.next().and_then(|program| program.rsplit('/').next()?.strip_prefix("python"));
    let mut options = words.take_while(|word| word.starts_with('-'));
    version.is_some_and(|version| version.chars().all(|letter| letter.is_ascii_digit() || letter == '.'))
        && !options.any(|option| option.contains(['I', 'E', 'S']))
}

fn names_interpreter(script: &Path) -> bool {
    let mut start = Vec::new();
    fs::File::open(script).and_then(|file| file.take(256).read_to_end(&mut start)).ok();
    let start = String::from_utf8_lossy(&start);
    let line = start.lines().next().and_then(|line| line.strip_prefix("#!"));
    line.is_some_and(|line| runs_package(line.split_whitespace().skip_while(|word| word.ends_with("/env"))))
}

#[cfg(test)]
mod tests {
    use super::runs_package;

    #[test]
    fn only_a_python_that_runs_the_package_is_sure_to_wait() {
        for (command, expected) in [
            ("python train.py -I", true),
            ("/opt/bin/python3.11 -u -m train", true),
            ("python -uI train.py", false),
            ("python-wrapper.sh train.py", false),
            ("sh -c python", false),
        ] {
            assert_eq!(runs_package(command.split(' ')), expected, "{command}");
        }
    }
}
