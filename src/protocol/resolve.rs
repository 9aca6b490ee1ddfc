//! Turns orders into a process's exact words and variables.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::sync::LazyLock;

use minijinja::value::Serde;
use minijinja::{Error, ErrorKind, UndefinedBehavior, Value};
use serde::{Deserialize, Serialize};

use super::expand::expand;
use super::{Environment, Launch, Layout, Text};

/// What templates can name. Most of it is known only once the gang has met.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Facts {
    /// The prefix of muster's own paths: empty in a pod.
    pub root: String,
    /// The name of the process's user, made up if the image has none for it.
    pub user: String,
    /// The network interface that has this replica's address.
    pub interface: String,
    /// The CPUs that this replica may use.
    pub cpus: u32,
    /// Whether the replicas share one machine's ports, as they do outside a cluster.
    pub shared_ports: bool,
    /// The URL of the agent's progress endpoint, or empty if it has none.
    pub progress_url: String,
    /// Whether the MPI on the PATH is Open MPI 4 or older.
    pub open_mpi_4: bool,
    /// Starts of this run before this one.
    pub restarts: u32,
    pub replica: u32,
    /// For a command that starts ranks itself: the first of its replica's.
    pub rank: u32,
    pub local_rank: u32,
    hosts: Value,
    shared: Value,
}

/// A process, ready to start.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Command {
    pub words: Vec<String>,
    /// The variables to set over the inherited ones.
    pub env: Environment,
}

#[derive(Debug, thiserror::Error)]
pub enum ResolveError {
    #[error("{0}")]
    Template(String),
    #[error("$(NAME) references expand to more than {} KiB, which no process can be given", MAX_EXPANDED >> 10)]
    TooLong,
}

/// Keeps the reason alone: the template's name and line mean nothing to a user.
impl From<Error> for ResolveError {
    fn from(error: Error) -> Self {
        Self::Template(error.detail().map_or_else(|| error.to_string(), str::to_owned))
    }
}

/// Linux's limit on one argument or variable.
const MAX_EXPANDED: usize = 128 << 10;

static TEMPLATES: LazyLock<minijinja::Environment> = LazyLock::new(|| {
    let mut templates = minijinja::Environment::new();
    templates.set_undefined_behavior(UndefinedBehavior::Strict);
    // Brackets an IPv6 address, so that a port can follow it.
    templates.add_filter("bracketed", |host: &str| match host.contains(':') {
        true => format!("[{host}]"),
        false => host.to_owned(),
    });
    templates.add_filter("subnet", |hosts: Vec<String>| subnet(&hosts).unwrap_or_default());
    templates
        .add_function("fail", |why: String| Err::<String, _>(Error::new(ErrorKind::InvalidOperation, why)));
    templates
});

/// The smallest IPv4 network that holds all these addresses. Open MPI misreads the lengths 0 and 32.
fn subnet(hosts: &[String]) -> Option<String> {
    let addresses = hosts.iter().map(|host| host.parse().ok().map(Ipv4Addr::to_bits));
    let addresses: Vec<u32> = addresses.collect::<Option<_>>()?;
    let first = *addresses.first()?;
    let length = addresses.iter().fold(1, |differing, address| differing | (address ^ first)).leading_zeros();
    (length > 0).then(|| format!("{}/{length}", Ipv4Addr::from_bits(first & !(u32::MAX >> length))))
}

impl Facts {
    /// The facts of rank 0's first start, given each replica's address or name and what it shared.
    /// Clones are cheap whatever the size of the gang.
    pub fn new(hosts: impl IntoIterator<Item = impl AsRef<str>>, shared: &[serde_json::Value]) -> Self {
        Self {
            user: "muster".into(),
            interface: "eth0".into(),
            cpus: 1,
            hosts: Vec::from_iter(hosts.into_iter().map(|host| Value::from(host.as_ref()))).into(),
            shared: Serde(shared).into(),
            ..Self::default()
        }
    }

    /// The same facts for one slot of one replica.
    pub fn at(&self, replica: u32, local_rank: u32, slots: u32) -> Self {
        let rank = Layout::new(slots).rank(replica, local_rank);
        Self { replica, local_rank, rank, ..self.clone() }
    }
}

impl Text {
    /// The text for a process whose variables `lookup` gives.
    pub fn resolve<'a>(
        &'a self,
        facts: &Facts,
        lookup: &dyn Fn(&str) -> Option<&'a str>,
    ) -> Result<String, ResolveError> {
        match self {
            Self::Literal(text) => Ok(text.clone()),
            Self::Template(source) => Ok(TEMPLATES.render_str(source, Value::from(Serde(facts)))?),
            Self::Joined(parts) => parts.iter().map(|part| part.resolve(facts, lookup)).collect(),
            Self::Expand(text) => {
                let pieces = expand(text, lookup);
                let length: usize = pieces.iter().map(|piece| piece.len()).sum();
                if length < MAX_EXPANDED { Ok(join(&pieces)) } else { Err(ResolveError::TooLong) }
            }
        }
    }

    /// The text where no variable matters: a file's path or content.
    pub fn render(&self, facts: &Facts) -> Result<String, ResolveError> {
        self.resolve(facts, &|_| None)
    }
}

/// Joins expanded text so that `$(MASTER_ADDR):$(MASTER_PORT)` parses on IPv6 as it does on IPv4.
fn join(pieces: &[&str]) -> String {
    let mut text = String::new();
    for (at, piece) in pieces.iter().enumerate() {
        let before_port = pieces.get(at + 1).is_some_and(|next| next.starts_with(':'));
        if before_port && piece.parse::<Ipv6Addr>().is_ok() {
            text.extend(["[", piece, "]"]);
        } else {
            text += piece;
        }
    }
    text
}

impl Launch {
    /// The process to start. Each variable sees the inherited ones and those before it; the words see all.
    pub fn resolve(&self, facts: &Facts, inherited: &Environment) -> Result<Command, ResolveError> {
        let mut env = Environment::new();
        let resolve = |text: &Text, env: &Environment| {
            text.resolve(facts, &|name| env.get(name).or_else(|| inherited.get(name)).map(String::as_str))
        };
        for variable in &self.env {
            let mut rivals = variable.unless.iter().chain(variable.fallback.then_some(&variable.name));
            if !rivals.any(|name| inherited.contains_key(name)) {
                let value = resolve(&variable.value, &env)?;
                env.insert(variable.name.clone(), value);
            }
        }
        let words = self.command.iter().map(|word| resolve(word, &env)).collect::<Result<_, _>>()?;
        Ok(Command { words, env })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::Variable;

    #[test]
    fn each_process_gets_its_own_words_and_user_text_is_never_a_template() {
        let launch = Launch {
            command: vec![
                Text::user("--to=$(URL)/$(RANK)"),
                Text::literal("$(RANK)"),
                Text::user("{{rank}}$"),
            ],
            env: vec![
                Variable::new("RANK", Text::template("{{rank}}")),
                Variable::new(
                    "URL",
                    Text::Joined(vec![Text::template("{{hosts[0]|bracketed}}:"), Text::user("$(P)")]),
                ),
                Variable { fallback: true, ..Variable::new("P", Text::literal(1)) },
            ],
        };
        let launch: Launch = serde_json::from_str(&serde_json::to_string(&launch).unwrap()).unwrap();
        let facts = Facts::new(["fd00::1", "fd00::2"], &[]).at(1, 1, 2);
        let command = launch.resolve(&facts, &Environment::from([("P".into(), "80".into())])).unwrap();
        assert_eq!(command.words, ["--to=[fd00::1]:80/3", "$(RANK)", "{{rank}}$"]);
        assert!(!command.env.contains_key("P"));
    }

    #[test]
    fn an_ipv6_address_is_bracketed_before_a_port() {
        let text = Text::user("tcp://$(A):80 $(A) [$(A)]:80");
        let resolved = text.resolve(&Facts::new(["a"], &[]), &|_| Some("fd00::1")).unwrap();
        assert_eq!(resolved, "tcp://[fd00::1]:80 fd00::1 [fd00::1]:80");
    }

    #[test]
    fn a_subnet_holds_every_host() {
        for (hosts, expected) in [
            (["10.0.1.7", "10.0.3.200"], "10.0.0.0/22"),
            (["10.0.1.7", "10.0.1.7"], "10.0.1.6/31"),
            (["10.0.1.7", "192.168.0.1"], ""),
            (["fd00::1", "fd00::2"], ""),
        ] {
            assert_eq!(Text::template("{{hosts|subnet}}").render(&Facts::new(hosts, &[])).unwrap(), expected);
        }
    }

    #[test]
    fn references_cannot_grow_without_bound() {
        let doubling = Variable::new("A", Text::user("$(A)$(A)"));
        let launch = Launch { command: vec![], env: vec![doubling; 64] };
        let result = launch.resolve(&Facts::new(["a"], &[]), &Environment::new());
        assert!(matches!(result, Err(ResolveError::TooLong)));
    }

    #[test]
    fn a_template_can_fail_in_its_own_words() {
        let error = Text::template("{{ fail('no devices') }}").render(&Facts::new(["a"], &[])).unwrap_err();
        assert_eq!(error.to_string(), "no devices");
    }
}
