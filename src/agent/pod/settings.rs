//! What the agent is given: its variables, and the files in its pod.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs, io};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::sync::watch;

use crate::agent::clock::now;
use crate::agent::coordination::Past;
use crate::agent::net::Tls;
use crate::protocol::{
    ADDRESS_VARIABLE, Assignment, CERTIFICATE_FILE, Environment, GIVEN, KEY_FILE, Keys, Layout,
    ORDERS_VARIABLE, Orders, Policy, REPLICA_VARIABLE, ROOT_VARIABLE, SHARE_FILE, SPARE_VARIABLE, Sample,
    Share, StartMode,
};

/// Where the agent keeps its [`SavedAssignment`], for itself and for the commands that users run in the pod.
pub const SAVED_ASSIGNMENT_FILE: &str = "/muster/seat.json";

/// The place that the pod has taken since it was made.
#[derive(Serialize, Deserialize)]
pub struct SavedAssignment {
    pub assignment: Assignment,
    pub past: Past,
    /// The training so far, if it led the gang before.
    pub sample: Sample,
}

pub struct Settings {
    pub orders: Orders,
    /// 0 in a spare that has no place yet.
    pub replica: u32,
    /// Its number, if the pod was made as a spare.
    pub spare: Option<u32>,
    pub saved_assignment: Option<SavedAssignment>,
    pub address: String,
    /// Empty in a pod.
    pub root: String,
    /// The variables that every process inherits.
    pub environment: Environment,
    pub(super) policy: watch::Sender<Policy>,
    /// A later place than its present one, once it has been given one.
    pub(super) new_place: watch::Sender<Option<Assignment>>,
}

impl Settings {
    pub fn from_env() -> Result<Self> {
        let variable = |name| env::var(name).with_context(|| format!("cannot read {name}"));
        let root = env::var(ROOT_VARIABLE).unwrap_or_default();
        // With RUST_BACKTRACE set, making an error would read half a megabyte of unwinding tables into memory.
        let spare = env::var(SPARE_VARIABLE).ok().and_then(|number| number.parse().ok());
        let saved = fs::read(format!("{root}{SAVED_ASSIGNMENT_FILE}")).ok();
        let saved_assignment = saved.map(|json| serde_json::from_slice(&json)).transpose();
        let saved_assignment =
            saved_assignment.with_context(|| format!("{SAVED_ASSIGNMENT_FILE} is not valid"))?;
        let mut environment = environment();
        environment.remove(ORDERS_VARIABLE);
        let (orders, replica) = if let Some(SavedAssignment { assignment, .. }) = &saved_assignment {
            environment.extend(assignment.env.clone());
            (assignment.orders.clone(), Some(assignment.replica))
        } else {
            let orders = serde_json::from_str::<Orders>(&variable(ORDERS_VARIABLE)?)
                .with_context(|| format!("{ORDERS_VARIABLE} is not valid"))?;
            (orders, if spare.is_some() { Some(0) } else { variable(REPLICA_VARIABLE)?.parse().ok() })
        };
        let replicas = orders.rendezvous.replicas;
        let replica = replica
            .filter(|replica| *replica < replicas)
            .with_context(|| format!("{REPLICA_VARIABLE} must be a number below {replicas}"))?;
        let (address, policy) = (variable(ADDRESS_VARIABLE)?, watch::Sender::new(orders.policy.clone()));
        let new_place = watch::Sender::default();
        Ok(Self { environment, orders, replica, spare, saved_assignment, address, root, policy, new_place })
    }

    pub fn is_waiting_spare(&self) -> bool {
        self.spare.is_some() && self.saved_assignment.is_none()
    }

    /// The one address to listen on, where replicas share a machine.
    pub fn own_address(&self) -> Option<&str> {
        (!self.in_pod()).then_some(&self.address)
    }

    pub fn in_pod(&self) -> bool {
        self.root.is_empty()
    }

    /// Whether it has a driver such as `mpirun`. One with a daemon reaches the other replicas through that.
    pub fn has_remote_shell(&self) -> bool {
        self.orders.work.start == StartMode::Leader && self.orders.work.daemon.is_empty()
    }

    pub fn layout(&self) -> Layout {
        Layout::new(self.orders.work.slots)
    }

    pub fn slots(&self) -> u32 {
        self.layout().slots()
    }

    /// Where one of the protocol's paths is.
    pub fn path(&self, absolute: &str) -> PathBuf {
        format!("{}{absolute}", self.root).into()
    }

    pub fn given_path(&self, name: &str) -> PathBuf {
        self.path(GIVEN).join(name)
    }

    fn given(&self, name: &str) -> Result<String> {
        let path = self.given_path(name);
        fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))
    }

    pub fn tls(&self) -> Result<Tls> {
        let keys = Keys { certificate: self.given(CERTIFICATE_FILE)?, key: self.given(KEY_FILE)? };
        Tls::new(&keys, &self.orders.gang_id())
    }

    /// The policy as it is now.
    pub fn policy(&self) -> Policy {
        self.policy.borrow().clone()
    }

    pub fn has_new_place(&self) -> bool {
        self.new_place.borrow().is_some()
    }

    pub async fn await_new_place(&self) {
        self.new_place.subscribe().wait_for(Option::is_some).await.ok();
    }

    /// Waits for what this replica is to tell its peers.
    pub async fn share(&self) -> Result<Value> {
        const MOST_KIB: usize = 64;
        let Some(Share { annotation, wait_seconds }) = &self.orders.work.share else {
            return Ok(Value::Null);
        };
        let deadline = now() + Duration::from_secs((*wait_seconds).into());
        let text = loop {
            match self.given(SHARE_FILE) {
                Ok(text) if !text.trim().is_empty() => break text,
                _ if now() < deadline => tokio::time::sleep(Duration::from_millis(100)).await,
                _ => bail!(
                    "the pod has no annotation {annotation} after {wait_seconds} s; check that the node's \
                     device plugin writes it"
                ),
            }
        };
        ensure!(text.len() <= MOST_KIB << 10, "the pod's annotation {annotation} is over {MOST_KIB} KiB");
        serde_json::from_str(&text).with_context(|| format!("the pod's annotation {annotation} is not JSON"))
    }
}

pub fn create_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

/// This process's variables, less any that are not text. Children inherit those untouched.
pub fn environment() -> Environment {
    let as_text = |(name, value): (std::ffi::OsString, std::ffi::OsString)| {
        Some((name.into_string().ok()?, value.into_string().ok()?))
    };
    std::env::vars_os().filter_map(as_text).collect()
}
