//! What a rank writes when it has waited too long for its peers.

use std::sync::LazyLock;

use memchr::memmem::Finder;

const NOTICES: [&str; 10] = [
    // In a collective of Gloo or NCCL.
    "ms for recv operation",
    "ms for send operation",
    "collective operation timeout",
    "monitoredBarrier in ",
    // At PyTorch's store, where the ranks meet and make their groups.
    "wait timeout after ",
    "Error: Socket Timeout",
    "seconds waiting for clients",
    "client socket has timed out",
    "in store based barrier on rank",
    // At torchrun's rendezvous.
    "RendezvousTimeoutError",
];

pub fn tells_of_timeout(output: &[u8]) -> bool {
    static FINDERS: LazyLock<[Finder; NOTICES.len()]> = LazyLock::new(|| NOTICES.map(Finder::new));
    FINDERS.iter().any(|finder| finder.find(output).is_some())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_for_peers_is_told_from_other_timeouts() {
        for line in [
            "Timed out waiting 1800000ms for recv operation to complete",
            "[Rank 0]: Ranks 2 failed to pass monitoredBarrier in 5000 ms",
            "torch.distributed.DistStoreError: wait timeout after 600000ms, keys: /default_pg/0//cpu//0/0",
            "torch.distributed.DistStoreError: Timed out after 601 seconds waiting for clients. 2/3 clients joined.",
            "DistNetworkError: The client socket has timed out after 600000ms while trying to connect to (a, 1).",
            "RuntimeError: Socket Timeout",
            "Timed out initializing process group in store based barrier on rank 1, for key: store_based_barrier_key:1",
        ] {
            assert!(tells_of_timeout(line.as_bytes()), "{line}");
        }
        for line in
            ["Lock wait timeout exceeded", "ReadTimeoutError: Read timed out.", "socket.timeout: timed out"]
        {
            assert!(!tells_of_timeout(line.as_bytes()), "{line}");
        }
    }
}
