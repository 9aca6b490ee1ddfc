//! One attempt: an agent for each replica, from their start until they have all exited.

use std::io::IsTerminal;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};
use std::{fs, io};

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, kill_process};
use tokio::signal::unix::{self, SignalKind};

use super::machine::Machine;
use super::relay::Relay;
use super::stops::{Stop, Stops};
use crate::api::RESERVED_VARIABLES;
use crate::cli::output;
use crate::lifecycle::{Exit, Pod, Seconds, Trainer};
use crate::plan::Plan;
use crate::process::exit_code;
use crate::protocol::{
    ADDRESS_VARIABLE, Cause, Facts, Keys, MemberId, ORDERS_VARIABLE, REPLICA_VARIABLE, REPORT_FILE,
    ROOT_VARIABLE, Report, StartMode,
};
use crate::render::{Attempt, orders};

/// Agents that have met exit together. One that outlasts the first by this much is told to stop.
const LINGER: Duration = Duration::from_secs(3);
/// Agents kill their ranks when the grace period ends; this much later they are killed themselves.
const MARGIN: Duration = Duration::from_secs(5);

pub struct Gang<'a> {
    machine: &'a Machine,
    grace: Duration,
    agents: Vec<Child>,
    /// Replicas and how they exited, in that order of time.
    exits: Vec<(u32, ExitStatus)>,
    exit_signals: unix::Signal,
    relays: Vec<JoinHandle<()>>,
}

impl<'a> Gang<'a> {
    pub fn start(plan: &Plan, attempt: &Attempt, machine: &'a Machine, stops: &Stops) -> Result<Self> {
        let mut orders = orders(plan, attempt);
        orders.rendezvous.leader = machine.addresses[..1].to_vec();
        (orders.rendezvous.port, orders.rendezvous.status_port) = machine.ports;
        // Here a lost agent gets a whole new gang, and the devices are shared with the machine's other programs.
        orders.replaceable = false;
        orders.work.shares_devices = true;
        orders.work.awaits_sidecars = false;
        orders.work.memory_request = None;
        orders.logs.bars_as_lines = false;
        // A lone rank gets the terminal, so that a debugger works. Several would compete for what is typed.
        let interactive =
            plan.processes == 1 && plan.work.start != StartMode::Leader && io::stdin().is_terminal();
        orders.work.interactive = interactive;
        let keys = Keys::generate()?;
        let mut facts = Facts::new(&machine.addresses, &[]);
        facts.shared_ports = true;
        facts.restarts = attempt.counters.starts;
        facts.interface = "lo".into();

        let exit_signals = unix::signal(SignalKind::child())?;
        let err = Relay::new(io::stderr(), plan, stops);
        let out = if machine.keeps_stdout { &err } else { &Relay::new(io::stdout(), plan, stops) };
        let (mut agents, mut relays) = (Vec::new(), Vec::new());
        for (replica, address) in (0..).zip(&machine.addresses) {
            machine.reset_folder(replica, &keys)?;
            facts.root = machine.root(replica);
            let own_orders = serde_json::to_string(&orders)?;
            // The replicas share this machine, so only the first sets it up.
            orders.work.setup = None;
            let mut command = Command::new(&machine.agent);
            for name in RESERVED_VARIABLES {
                command.env_remove(name);
            }
            command
                .arg("run")
                .envs(plan.container_environment(&facts.at(replica, 0, plan.work.slots))?)
                .envs([
                    (ORDERS_VARIABLE, &own_orders),
                    (ADDRESS_VARIABLE, address),
                    (ROOT_VARIABLE, &facts.root),
                ])
                .env(REPLICA_VARIABLE, replica.to_string())
                .stdout(Stdio::piped())
                .stderr(Stdio::piped());
            // Ctrl-C then reaches only us, and each rank gets one SIGTERM as it would in a pod.
            // An interactive agent starts a session instead, which the leader of a group could not.
            if !interactive {
                command.stdin(Stdio::null()).process_group(0);
            }
            let mut agent = command.spawn().context("cannot start muster-agent: install it beside muster")?;
            relays.push(out.attach(replica, agent.stdout.take().context("the agent has no output")?)?);
            relays.push(err.attach(replica, agent.stderr.take().context("the agent has no output")?)?);
            agents.push(agent);
        }
        let grace = Duration::from_secs(plan.policy.grace_seconds.into());
        Ok(Self { machine, grace, agents, exits: Vec::new(), exit_signals, relays })
    }

    /// Waits until no process is left.
    pub async fn finish(mut self, stops: &mut Stops) -> Result<Vec<Arc<Pod>>, Stop> {
        let mut stop = tokio::select! {
            () = self.exited(1) => None,
            stop = stops.next() => Some(stop),
        };
        let all = self.agents.len();
        if stop.is_none() {
            let _ = tokio::time::timeout(LINGER, self.exited(all)).await;
        } else if stop == Some(Stop::Signal(SignalKind::interrupt())) {
            let seconds = self.grace.as_secs();
            output::note(format_args!("stopping: the ranks have {seconds} s, or until the next Ctrl-C"));
        }
        for agent in &mut self.agents {
            if matches!(agent.try_wait(), Ok(None)) {
                let _ = kill_process(Pid::from_child(agent), Signal::TERM);
            }
        }
        let deadline = Instant::now() + self.grace + MARGIN;
        while let Some(next) = tokio::select! {
            _ = tokio::time::timeout_at(deadline.into(), self.exited(all)) => None,
            next = stops.next() => Some(next),
        } {
            if stop.is_some() && matches!(next, Stop::Signal(_)) {
                break;
            }
            stop = stop.or(Some(next));
        }
        self.machine.kill_processes();
        for relay in self.relays.drain(..) {
            let _ = relay.join();
        }
        stop.map_or_else(|| Ok(self.pods()), Err)
    }

    async fn exited(&mut self, wanted: usize) {
        loop {
            for (replica, agent) in (0..).zip(&mut self.agents) {
                if self.exits.iter().all(|(known, _)| *known != replica) {
                    self.exits.extend(agent.try_wait().ok().flatten().map(|status| (replica, status)));
                }
            }
            if self.exits.len() >= wanted {
                return;
            }
            self.exit_signals.recv().await;
        }
    }

    /// The agents as `lifecycle` would see their pods.
    fn pods(&self) -> Vec<Arc<Pod>> {
        let pod = |(order, &(replica, status)): (Seconds, &(u32, ExitStatus))| {
            let message = fs::read_to_string(self.machine.root(replica) + REPORT_FILE).unwrap_or_default();
            let mut report = Report::decode(&message).map(Box::new);
            // An agent that we stopped, because the first had died, knows nothing of the cause.
            report.take_if(|report| {
                order > 0 && report.ending.as_ref().is_some_and(|it| it.cause == Cause::Stopped)
            });
            let exit = Exit { code: exit_code(status), time: order, ..Exit::default() };
            let trainer = Trainer::Ended(Box::new(exit));
            Arc::new(Pod {
                member: Some(MemberId { replica, incarnation: 0 }),
                trainer,
                finished: true,
                report,
                ..Pod::default()
            })
        };
        (0..).zip(&self.exits).map(pod).collect()
    }
}
