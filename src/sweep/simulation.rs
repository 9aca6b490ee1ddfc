//! A seeded model of one sweep, with stale views, crashes, delayed requests, and users who delete and suspend.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;

use super::tests::planned;
use super::trial::Signals;
use super::*;

const PARALLEL: usize = 3;
const TRIALS: usize = 14;
const STEPS: u64 = 9;

/// A mistake to make on purpose, to show that the model would find it.
#[derive(Clone, Copy, PartialEq)]
enum Sabotage {
    CreateRunning,
    TrustTheCache,
    IgnoreVersions,
}

#[derive(Clone, Default)]
struct Job {
    version: u64,
    suspend: bool,
    is_held: bool,
    /// Whether its ranks run, which they do for a while after it is suspended.
    runs: bool,
    has_run: bool,
    step: u64,
    ending: Option<Phase>,
}

#[derive(Clone)]
enum Request {
    Save(u64, Box<TrainingSweepStatus>),
    Create(String),
    Switch(String, u64, Switch),
}

struct World {
    random: Rng,
    sabotage: Option<Sabotage>,
    plan: SweepPlan,
    status: TrainingSweepStatus,
    status_version: u64,
    jobs: BTreeMap<String, Job>,
    /// Every state that the jobs have had, and how far the operator's watch has come.
    history: Vec<BTreeMap<String, Job>>,
    watched: usize,
    /// What the operator has yet to send, and what a dead one had sent.
    queued: Vec<Request>,
    delayed: Vec<Request>,
    started: BTreeSet<String>,
    deleted: BTreeSet<String>,
}

fn loss(name: &str, step: u64) -> String {
    (Rng::with_seed(name.bytes().map(u64::from).sum()).f64() + 1.0 / step as f64).to_string()
}

impl Job {
    fn view(&self, name: &str) -> TrialJob {
        let is_at_rest = self.suspend && !self.runs;
        let rungs =
            [1, 3, 9].into_iter().filter(|rung| *rung <= self.step).map(|rung| loss(name, rung)).collect();
        let phase = self.ending.or(Some(if self.suspend { Phase::Suspended } else { Phase::Running }));
        let signals = Signals {
            phase,
            suspend: self.suspend,
            is_held: self.is_held,
            is_at_rest,
            is_complete: self.step == STEPS,
            rungs,
            ..Signals::default()
        };
        TrialJob { signals, step: Some(self.step), last: Some(loss(name, self.step)), ..TrialJob::default() }
    }
}

impl World {
    fn change(&mut self, name: &str, change: impl FnOnce(&mut Job)) {
        let version = self.history.len() as u64;
        self.jobs.entry(name.into()).and_modify(|job| {
            change(job);
            job.version = version;
        });
        self.history.push(self.jobs.clone());
    }

    fn pass(&mut self) {
        let seen = |name: &String| {
            let cached = self.history[self.watched].get(name);
            if self.sabotage == Some(Sabotage::TrustTheCache) {
                cached
            } else {
                cached.or(self.jobs.get(name))
            }
        };
        let jobs = self
            .status
            .trials
            .iter()
            .filter_map(|trial| Some((trial.trial.clone(), seen(&trial.trial)?.view(&trial.trial))));
        let Decision { status, actions } =
            decide(&self.plan, &self.status, &Observed { jobs: jobs.collect(), ..Observed::default() }, 0);
        let requests =
            actions.into_iter().map(|(index, action)| match (action, status.trials[index].trial.clone()) {
                (Action::Create, name) => Request::Create(name),
                (Action::Switch(switch), name) => {
                    Request::Switch(name.clone(), seen(&name).unwrap().version, switch)
                }
            });
        self.queued = [Request::Save(self.status_version, status.clone().into())]
            .into_iter()
            .chain(requests)
            .rev()
            .collect();
    }

    fn serve(&mut self, request: Request) -> Result<(), String> {
        match request {
            Request::Save(version, _) if version != self.status_version => self.queued.clear(),
            Request::Save(_, status) => {
                for (old, new) in self.status.trials.iter().zip(&status.trials) {
                    let is_kept = old.parameters == new.parameters && (old.state.is_active() || old == new);
                    let is_wrongly_lost = new.state == TrialState::Lost && !self.deleted.contains(&new.trial);
                    if !is_kept || is_wrongly_lost {
                        return Err(format!("{old:?} became {new:?}"));
                    }
                }
                (self.status, self.status_version) = (*status, self.status_version + 1);
            }
            Request::Create(name) if !self.jobs.contains_key(&name) => {
                let is_held = self.sabotage != Some(Sabotage::CreateRunning);
                self.jobs.insert(name.clone(), Job { suspend: is_held, is_held, ..Job::default() });
                self.change(&name, |_| {});
            }
            Request::Switch(name, version, switch) => {
                if self.sabotage == Some(Sabotage::IgnoreVersions)
                    || self.jobs.get(&name).is_some_and(|job| job.version == version)
                {
                    self.change(&name, |job| {
                        (job.suspend, job.is_held) = (switch != Switch::Release, switch == Switch::Hold)
                    });
                }
            }
            Request::Create(_) => {}
        }
        Ok(())
    }

    /// What the job controller and the ranks do.
    fn advance(&mut self, name: &str) -> Result<(), String> {
        let (job, luck) = (&self.jobs[name], self.random.u32(..40));
        if job.ending.is_some() || (job.suspend && !job.runs) {
            return Ok(());
        } else if !job.suspend && !job.has_run && !self.started.insert(name.into()) {
            return Err(format!("{name} ran twice"));
        }
        self.change(name, |job| match luck {
            _ if job.suspend => job.runs = false,
            _ if !job.runs => (job.runs, job.has_run) = (true, true),
            // Preempted, and so started again from the beginning.
            0 => job.runs = false,
            1 => (job.runs, job.ending) = (false, Some(Phase::Failed)),
            _ if job.step == STEPS => (job.runs, job.ending) = (false, Some(Phase::Succeeded)),
            _ => job.step += 1,
        });
        match self.jobs.values().filter(|job| job.runs).count() {
            ..=PARALLEL => Ok(()),
            running => Err(format!("{running} trials run at once")),
        }
    }

    fn step(&mut self, has_faults: bool) -> Result<(), String> {
        let some_job = self.random.choice(Vec::from_iter(self.jobs.keys().cloned()));
        match (self.random.u32(..if has_faults { 100 } else { 88 }), some_job) {
            (..30, _) => match self.queued.pop() {
                Some(request) => self.serve(request)?,
                None => self.pass(),
            },
            (30..38, _) => self.watched = self.random.usize(self.watched..self.history.len()),
            (38, _) if !self.delayed.is_empty() => {
                let (request, queued) =
                    (self.delayed.swap_remove(self.random.usize(..self.delayed.len())), self.queued.clone());
                self.serve(request)?;
                self.queued = queued;
            }
            (39..88, Some(name)) => self.advance(&name)?,
            // The operator dies with a request on its way, and the next one lists the jobs afresh.
            (88..96, _) => {
                self.delayed.extend(self.queued.pop());
                (self.queued, self.watched) = (Vec::new(), self.history.len() - 1);
            }
            (96..99, Some(name)) if self.jobs[&name].ending.is_some() || self.random.u32(..8) == 0 => {
                self.jobs.remove(&name);
                self.deleted.insert(name.clone());
                self.change(&name, |_| {});
            }
            (99, _) => {
                (self.plan.suspend, self.status_version) =
                    (!self.plan.suspend && self.random.bool(), self.status_version + 1)
            }
            _ => {}
        }
        Ok(())
    }
}

fn run(seed: u64, sabotage: Option<Sabotage>) -> Result<TrainingSweepStatus, String> {
    let limits = format!("maxTrials: {TRIALS}, parallelTrials: {PARALLEL}, maxFailedTrials: 99");
    let mut world = World {
        random: Rng::with_seed(seed),
        sabotage,
        plan: planned(&format!(
            "parameters: {{x: {{min: 0, max: 1}}}}, method: Random, {limits}, earlyStopping: {{minSteps: 1}}"
        )),
        status: TrainingSweepStatus::default(),
        status_version: 0,
        jobs: BTreeMap::new(),
        history: vec![BTreeMap::new()],
        watched: 0,
        queued: Vec::new(),
        delayed: Vec::new(),
        started: BTreeSet::new(),
        deleted: BTreeSet::new(),
    };
    (0..800).try_for_each(|_| world.step(true))?;
    world.plan.suspend = false;
    for _ in 0..20_000 {
        world.step(false)?;
        if world.status.phase.is_some_and(Phase::is_finished) {
            let is_idle = world.jobs.values().all(|job| job.ending.is_some() || job.suspend);
            return if is_idle && world.status.trials.len() == TRIALS {
                Ok(world.status)
            } else {
                Err("it ended too soon".into())
            };
        }
    }
    Err("it never ended".into())
}

#[test]
fn no_result_is_lost_no_trial_runs_twice_and_no_more_run_at_once_than_may() {
    let mut states = BTreeSet::new();
    for seed in 0..std::env::var("MUSTER_SEEDS").map_or(200, |seeds| seeds.parse().unwrap()) {
        let status = run(seed, None).unwrap_or_else(|broken| panic!("seed {seed}: {broken}"));
        states.extend(status.trials.iter().map(|trial| format!("{:?}", trial.state)));
    }
    assert_eq!(Vec::from_iter(states), ["Failed", "Lost", "Stopped", "Succeeded"]);
}

#[test]
fn each_safeguard_is_needed() {
    for sabotage in [Sabotage::CreateRunning, Sabotage::TrustTheCache, Sabotage::IgnoreVersions] {
        assert!((0..1000).any(|seed| run(seed, Some(sabotage)).is_err()), "{}", sabotage as u8);
    }
}
