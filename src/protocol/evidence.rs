//! What a failure shows of its cause.

use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;
use strum::{Display, EnumString};

use super::is_default;

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Evidence {
    /// The line that names the error.
    pub error: Option<String>,
    pub signature: Option<Signature>,
    /// The last step that the gang had shown in that start.
    pub step: Option<u64>,
    /// Absent if nothing speaks for the node or against it.
    pub node_at_fault: Option<bool>,
    /// Whether it came before its start's first step, in a run that has made steps. The checkpoint may be to blame.
    #[serde(skip_serializing_if = "is_default")]
    pub is_false_start: bool,
}

/// An error that muster knows by its text.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Display, EnumString)]
pub enum Signature {
    /// A syntax, import or usage error, or a missing script.
    Startup,
    DeviceMemory,
    DeviceAssert,
    IllegalAccess,
    BrokenDevice,
    /// A device cannot be used, which may be the node's fault or the image's.
    UnusableDevice,
    NoSpace,
    /// The network has failed, or storage on it.
    Network,
    /// A peer has gone, which is never the cause.
    PeerGone,
    #[serde(other)]
    Unknown,
}

impl Evidence {
    const MAX_ERROR: usize = 200;

    pub fn bounded(mut self) -> Self {
        self.error.iter_mut().for_each(|error| error.truncate(error.floor_char_boundary(Self::MAX_ERROR)));
        self
    }

    /// Whether it is an exception that says nothing of a device or of the machine, and so nothing against its pod.
    pub fn is_plain_exception(&self) -> bool {
        const MACHINE_WORDS: [&str; 10] =
            ["CUDA", "cuDNN", "CUBLAS", "NCCL", "HIP", "HCCL", "Xla", "Jax", "Errno", "Memory"];
        let is_plain = |error: &String| !MACHINE_WORDS.iter().any(|word| error.contains(word));
        self.signature.is_none() && self.error.as_ref().is_some_and(is_plain)
    }

    /// Whether it shows a fault of the program's by repeating the failure just before it.
    pub fn repeats(&self, before: &Self, is_on_other_node: bool) -> bool {
        let is_the_programs = match self.signature {
            Some(Signature::DeviceMemory | Signature::DeviceAssert) => true,
            // A broken device gives this too.
            Some(Signature::IllegalAccess) => is_on_other_node,
            _ => false,
        };
        is_the_programs
            && self.step.is_some()
            && (self.signature, self.step) == (before.signature, before.step)
    }
}

/// Whether two lines name one error. Ranks, addresses and sizes differ from one time to the next.
pub fn is_same_error(one: &str, other: &str) -> bool {
    one.matches(char::is_alphabetic).eq(other.matches(char::is_alphabetic))
}

/// A line without the rank that PyTorch, torchrun or the agent has put before it.
pub fn without_rank(mut line: &str) -> &str {
    while (line.starts_with("[rank") || line.starts_with("[default"))
        && let Some((_, rest)) = line.split_once(']')
    {
        let rest = rest.strip_prefix(':').unwrap_or(rest);
        line = rest.strip_prefix(' ').unwrap_or(rest);
    }
    line
}

/// Whether a line is the one that ends a Python traceback.
pub fn names_exception(line: &str) -> bool {
    let name = without_rank(line).split(':').next().unwrap_or_default();
    !name.contains(' ') && (name.ends_with("Error") || name.ends_with("Exception"))
}
